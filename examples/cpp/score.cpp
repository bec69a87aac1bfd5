// Scores photos with a fobor bundle, by the steps in docs/bundle-format.md:  score BUNDLE PHOTO...
// It prints a line for each photo, with its path, label, score and verdict between tabs.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>
#include <onnxruntime_cxx_api.h>
#include <vips/vips8>

namespace fs = std::filesystem;
using nlohmann::json;
using vips::VImage;

constexpr int NEWEST_FORMAT = 3;
constexpr float PROBABILITY_TOLERANCE = 0.25;
constexpr int WEIGHT_BITS = 22;

struct Picture {
    int width, height;
    std::vector<uint8_t> rgb;
};

struct Outputs {
    float score;
    std::vector<float> probabilities;
};

// Step 2 and step 4 round a half to the even number, as this does.
int nearest(double value) { return static_cast<int>(std::nearbyint(value)); }

std::string read_file(const fs::path& path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) throw std::runtime_error(path.string() + " can't be read.");
    return {std::istreambuf_iterator<char>(file), {}};
}

// Steps 1 and 2: the photo's region, upright and in sRGB.
Picture decode(const char* path, const std::array<double, 4>& region) {
    VImage image = VImage::new_from_file(path, VImage::option()->set("fail_on", VIPS_FAIL_ON_TRUNCATED)).autorot();
    if (image.format() != VIPS_FORMAT_UCHAR) throw std::runtime_error("This program reads only photos of 8 bits.");
    if (image.get_typeof(VIPS_META_ICC_NAME)) image = image.icc_transform("srgb");
    image = image.colourspace(VIPS_INTERPRETATION_sRGB);
    if (image.has_alpha()) image = image.flatten(VImage::option()->set("background", 255.0));
    const int left = region[0] * image.width(), top = region[1] * image.height();
    const int width = std::max(1, nearest(region[2] * image.width()) - left);
    const int height = std::max(1, nearest(region[3] * image.height()) - top);
    image = image.crop(left, top, width, height).copy_memory();
    const auto* rgb = static_cast<const uint8_t*>(image.data());
    return {width, height, {rgb, rgb + size_t{3} * width * height}};
}

double bilinear(double x) { return std::max(0.0, 1 - x); }
double bicubic(double x) { return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0; }

// Steps 3 and 4, along the rows. The result is transposed, so a second call does the columns and turns it back.
Picture frame_rows(const Picture& from, int edge, const json& framing) {
    const int size = framing.at("size"), margin = framing.at("margin"), side = size + 2 * margin;
    const bool cubic = framing.at("interpolation") == "bicubic";
    const double scale = static_cast<double>(from.width) / edge, stretch = std::max(1.0, scale);
    const double reach = (cubic ? 2 : 1) * stretch;
    Picture to{from.height, side, std::vector<uint8_t>(size_t{3} * from.height * side)};
    for (int x = 0; x < side; x++) {
        const int place = nearest((edge - size) / 2.0) - margin + x;
        const int mirrored = place < 0 ? -1 - place : place < edge ? place : 2 * edge - 1 - place;
        const double centre = (mirrored + 0.5) * scale;
        const int first = std::max(0.0, centre - reach + 0.5), end = std::min<double>(from.width, centre + reach + 0.5);
        std::vector<double> weights;
        for (int i = first; i < end; i++) weights.push_back((cubic ? bicubic : bilinear)(std::abs(i + 0.5 - centre) / stretch));
        const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
        for (double& weight : weights) weight = std::round(weight / total * (1 << WEIGHT_BITS));
        for (size_t y = 0; y < static_cast<size_t>(from.height); y++) {
            for (int channel = 0; channel < 3; channel++) {
                double sum = 1 << (WEIGHT_BITS - 1);
                for (int i = first; i < end; i++) sum += weights[i - first] * from.rgb[3 * (y * from.width + i) + channel];
                to.rgb[3 * (y + size_t{1} * x * to.width) + channel] = std::clamp(sum / (1 << WEIGHT_BITS), 0.0, 255.0);
            }
        }
    }
    return to;
}

Picture frame(const Picture& picture, const json& framing) {
    const auto resized = [&](int64_t edge) -> int {
        if (framing.at("frame") == "whole") return framing.at("size");
        return framing.at("resize").get<int>() * edge / std::min(picture.width, picture.height);
    };
    return frame_rows(frame_rows(picture, resized(picture.width), framing), resized(picture.height), framing);
}

// Step 5.
Outputs run(Ort::Session& session, uint8_t* rgb, int64_t side) {
    const int64_t shape[] = {1, side, side, 3};
    const char *input = "pixels", *names[] = {"score", "probabilities"};
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    const auto pixels = Ort::Value::CreateTensor(memory, rgb, 3 * side * side, shape, 4);
    const auto outputs = session.Run(Ort::RunOptions{}, &input, &pixels, 1, names, 2);
    const float* probabilities = outputs[1].GetTensorData<float>();
    const size_t classes = outputs[1].GetTensorTypeAndShapeInfo().GetElementCount();
    return {*outputs[0].GetTensorData<float>(), {probabilities, probabilities + classes}};
}

// One tensor of a safetensors file. This takes the machine to be little-endian.
template <typename Number>
std::vector<Number> tensor(const std::string& file, const char* name) {
    uint64_t length = 0;
    file.copy(reinterpret_cast<char*>(&length), 8);
    const std::array<size_t, 2> offsets = json::parse(file.substr(8, length)).at(name).at("data_offsets");
    std::vector<Number> numbers((offsets[1] - offsets[0]) / sizeof(Number));
    file.copy(reinterpret_cast<char*>(numbers.data()), numbers.size() * sizeof(Number), 8 + length + offsets[0]);
    return numbers;
}

void self_test(Ort::Session& session, const fs::path& bundle, const json& content) {
    const std::string file = read_file(bundle / "probe.safetensors");
    auto pixels = tensor<uint8_t>(file, "pixels");
    const auto scores = tensor<float>(file, "score"), probabilities = tensor<float>(file, "probabilities");
    const int side = content.at("framing").at("size").get<int>() + 2 * content.at("framing").at("margin").get<int>();
    for (size_t row = 0; row < scores.size(); row++) {
        const Outputs got = run(session, pixels.data() + row * 3 * side * side, side);
        bool agrees = std::abs(got.score - scores[row]) <= content.at("probe_tolerance").get<double>();
        for (size_t i = 0, classes = got.probabilities.size(); i < classes; i++)
            agrees &= std::abs(got.probabilities[i] - probabilities.at(row * classes + i)) <= PROBABILITY_TOLERANCE;
        if (!agrees) throw std::runtime_error("The bundle fails its self-test. Run `fobor check` on it.");
    }
}

int main(int count, char** arguments) try {
    if (count < 3) throw std::runtime_error("Usage: score BUNDLE PHOTO...");
    if (VIPS_INIT(arguments[0])) throw vips::VError();
    const fs::path bundle = arguments[1];
    const json manifest = json::parse(read_file(bundle / "bundle.json"));
    if (manifest.at("format") > NEWEST_FORMAT) throw std::runtime_error("The bundle's format is newer than this program.");
    const json &content = manifest.at("content"), &framing = content.at("framing"), &calibration = content.at("calibration");

    g_setenv("ORT_DISABLE_TELEMETRY", "1", true);
    Ort::Env environment(ORT_LOGGING_LEVEL_ERROR);
    environment.DisableTelemetryEvents();
    Ort::Session session(environment, (bundle / "graph.onnx").c_str(), Ort::SessionOptions{});
    self_test(session, bundle, content);

    int status = 0;
    for (char** path = arguments + 2; *path; path++) try {
        Picture square = frame(decode(*path, framing.at("region")), framing);
        const auto [score, probabilities] = run(session, square.rgb.data(), square.width);
        // Step 6.
        const std::string label = content.at("classes").at(std::ranges::max_element(probabilities) - probabilities.begin());
        const double threshold = calibration.at("class_thresholds").value(label, calibration.at("threshold").get<double>());
        std::cout << *path << '\t' << label << '\t' << json(score) << '\t' << (score >= threshold ? "known" : "unknown") << '\n';
    } catch (const std::exception& error) {
        std::cout << *path << "\t\t\terror\n";
        std::cerr << *path << ": " << error.what() << '\n';
        status = 1;
    }
    return status;
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
}
