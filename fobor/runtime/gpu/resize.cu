// The loader's steps after decoding, for a batch of photos of any sizes. Each row of the grid works on one photo.
// No thread depends on another, so the tests can run this same file on a CPU.

typedef unsigned char byte;
typedef long long word;

struct Plan {
    const byte* decoded;  // [height, width, 3]
    const byte* colours;  // [nodes, nodes, nodes, 3], the sRGB of the photo's own colours; null if those are sRGB
    byte* region;         // [down, across, 3]
    byte* columns;        // [side, down, 3]
    byte* square;         // [side, side, 3]
    word width, height, reduction, orientation, left, top, across, down, scaled[2], start[2];
};

#define EACH(index, count) \
    for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < (count); index += gridDim.x * blockDim.x)

__device__ int at_most(int value, int limit) { return value < limit ? value : limit; }

__device__ byte to_level(float value) { return value < 0 ? 0 : value > 255 ? 255 : (byte)(value + 0.5f); }

// Trilinear interpolation in a table whose nodes are `step` levels apart.
__device__ void to_srgb(const byte* colours, int step, byte* pixel) {
    int nodes = 255 / step + 1;
    float total[3] = {0, 0, 0};
    for (int corner = 0; corner < 8; corner++) {
        int node = 0;
        float weight = 1;
        for (int channel = 0; channel < 3; channel++) {
            int upper = corner >> channel & 1;
            float past = pixel[channel] % step / (float)step;
            node = node * nodes + at_most(pixel[channel] / step + upper, nodes - 1);
            weight *= upper ? past : 1 - past;
        }
        for (int channel = 0; channel < 3; channel++) total[channel] += weight * colours[3 * node + channel];
    }
    for (int channel = 0; channel < 3; channel++) pixel[channel] = to_level(total[channel]);
}

// Reduce the decoded picture, turn it upright, cut out the region and make its colours sRGB.
extern "C" __global__ void upright(const Plan* plans, word colour_step) {
    const Plan plan = plans[blockIdx.y];
    int width = plan.width, height = plan.height, cell = plan.reduction, turn = plan.orientation, across = plan.across;
    EACH(index, across * plan.down) {
        int column = plan.left + index % across, row = plan.top + index / across;
        int x = turn > 4 ? row : column, y = turn > 4 ? column : row;
        if (turn == 2 || turn == 3 || turn == 7 || turn == 8) x = (width - 1) / cell - x;
        if (turn == 3 || turn == 4 || turn == 6 || turn == 7) y = (height - 1) / cell - y;
        int total[3] = {0, 0, 0};
        for (int j = 0; j < cell; j++) {
            // An encoder fills the last cells by repeating the picture's edge.
            const byte* line = plan.decoded + 3 * plan.width * at_most(y * cell + j, height - 1);
            for (int i = 0; i < cell; i++) {
                const byte* source = line + 3 * at_most(x * cell + i, width - 1);
                for (int channel = 0; channel < 3; channel++) total[channel] += source[channel];
            }
        }
        byte pixel[3];
        for (int channel = 0; channel < 3; channel++) pixel[channel] = to_level(total[channel] / (float)(cell * cell));
        if (plan.colours) to_srgb(plan.colours, colour_step, pixel);
        for (int channel = 0; channel < 3; channel++) plan.region[3 * index + channel] = pixel[channel];
    }
}

// The triangle, or Keys' cubic with a = -0.5, which are Pillow's bilinear and bicubic filters.
__device__ float filter(float distance, bool cubic) {
    float x = distance < 0 ? -distance : distance;
    if (!cubic) return x < 1 ? 1 - x : 0;
    return x < 1 ? (1.5f * x - 2.5f) * x * x + 1 : x < 2 ? ((2.5f - 0.5f * x) * x - 4) * x + 2 : 0;
}

// An antialiased resize of one axis: [lines, length, 3] -> [side, lines, 3], so that two passes leave it upright.
extern "C" __global__ void resample(const Plan* plans, word axis, word side, word cubic) {
    const Plan plan = plans[blockIdx.y];
    const byte* source = axis ? plan.columns : plan.region;
    byte* target = axis ? plan.square : plan.columns;
    int lines = axis ? side : plan.down, length = axis ? plan.down : plan.across, places = side;
    int scaled = axis ? plan.scaled[1] : plan.scaled[0], start = axis ? plan.start[1] : plan.start[0];
    float scale = length / (float)scaled, stretch = scale > 1 ? scale : 1, reach = stretch * (cubic ? 2 : 1);
    EACH(index, lines * places) {
        int line = index / places, place = index % places, at = start + place;
        int mirrored = at < 0 ? -1 - at : at < scaled ? at : 2 * scaled - 1 - at;
        float centre = (mirrored + 0.5f) * scale, weights = 0, total[3] = {0, 0, 0};
        int end = at_most(centre + reach + 0.5f, length);
        for (int tap = centre > reach ? centre - reach + 0.5f : 0; tap < end; tap++) {
            float weight = filter((tap + 0.5f - centre) / stretch, cubic);
            weights += weight;
            for (int channel = 0; channel < 3; channel++) {
                total[channel] += weight * source[3 * (line * length + tap) + channel];
            }
        }
        for (int channel = 0; channel < 3; channel++) {
            target[3 * (place * lines + line) + channel] = to_level(total[channel] / weights);
        }
    }
}
