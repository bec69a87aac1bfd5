// Scores photos with a fobor bundle, by the steps in docs/bundle-format.md:  node score.js BUNDLE PHOTO...
// It prints a line for each photo, with its path, label, score and verdict between tabs.

import { readFileSync } from "node:fs";
import { join } from "node:path";
import sharp from "sharp";

process.env.ORT_DISABLE_TELEMETRY = "1"; // This must be set before the library loads.
const { InferenceSession, Tensor } = await import("onnxruntime-node");

const NEWEST_FORMAT = 3;
const PROBABILITY_TOLERANCE = 0.25;
const WEIGHT_UNIT = 2 ** 22;
const FILTERS = {
  bilinear: { radius: 1, at: (x) => Math.max(0, 1 - x) },
  bicubic: {
    radius: 2,
    at: (x) => (x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0),
  },
};

/** Step 2 and step 4 round a half to the even number. */
const nearest = (value) => (value % 1 === 0.5 ? 2 * Math.round(value / 2) : Math.round(value));

/** Steps 1 and 2: the photo's region, upright and in sRGB. */
async function decode(path, region) {
  const image = sharp(path, { autoOrient: true, failOn: "truncated" });
  const { autoOrient: upright, depth } = await image.metadata();
  if (depth !== "uchar") throw new Error("This program reads only photos of 8 bits.");
  const left = Math.floor(region[0] * upright.width);
  const top = Math.floor(region[1] * upright.height);
  const width = Math.max(1, nearest(region[2] * upright.width) - left);
  const height = Math.max(1, nearest(region[3] * upright.height) - top);
  const rgb = await image.extract({ left, top, width, height }).flatten({ background: "white" }).raw().toBuffer();
  return { width, height, rgb };
}

/** Steps 3 and 4, along the rows. The result is transposed, so a second call does the columns and turns it back. */
function frameRows({ width, height, rgb }, edge, { size, margin, interpolation }) {
  const side = size + 2 * margin;
  const filter = FILTERS[interpolation];
  const scale = width / edge;
  const stretch = Math.max(1, scale);
  const result = new Uint8ClampedArray(3 * height * side);
  for (let x = 0; x < side; x++) {
    const place = nearest((edge - size) / 2) - margin + x;
    const mirrored = place < 0 ? -1 - place : place < edge ? place : 2 * edge - 1 - place;
    const centre = (mirrored + 0.5) * scale;
    const first = Math.max(0, Math.floor(centre - filter.radius * stretch + 0.5));
    const end = Math.min(width, Math.floor(centre + filter.radius * stretch + 0.5));
    const raw = Array.from({ length: end - first }, (_, i) => filter.at(Math.abs(first + i + 0.5 - centre) / stretch));
    const total = raw.reduce((sum, weight) => sum + weight);
    const weights = raw.map((weight) => Math.sign(weight) * Math.round((Math.abs(weight) / total) * WEIGHT_UNIT));
    for (let y = 0; y < height; y++) {
      for (let channel = 0; channel < 3; channel++) {
        let sum = WEIGHT_UNIT / 2;
        for (let i = first; i < end; i++) sum += weights[i - first] * rgb[3 * (y * width + i) + channel];
        result[3 * (x * height + y) + channel] = Math.floor(sum / WEIGHT_UNIT);
      }
    }
  }
  return { width: height, height: side, rgb: new Uint8Array(result.buffer) };
}

function frame(picture, framing) {
  const short = Math.min(picture.width, picture.height);
  const resized = (edge) => (framing.frame === "whole" ? framing.size : Math.floor((framing.resize * edge) / short));
  return frameRows(frameRows(picture, resized(picture.width), framing), resized(picture.height), framing);
}

/** Step 5. */
function run(session, rgb, shape) {
  return session.run({ pixels: new Tensor("uint8", rgb, shape) }, ["score", "probabilities"]);
}

/** One tensor of a safetensors file. This takes the machine to be little-endian. */
function tensor(file, name, Numbers) {
  const start = 8 + Number(file.readBigUInt64LE());
  const { shape, data_offsets: offsets } = JSON.parse(file.toString("utf8", 8, start))[name];
  return { shape, data: new Numbers(Uint8Array.from(file.subarray(start + offsets[0], start + offsets[1])).buffer) };
}

async function selfTest(session, bundle, tolerance) {
  const file = readFileSync(join(bundle, "probe.safetensors"));
  const pixels = tensor(file, "pixels", Uint8Array);
  const got = await run(session, pixels.data, pixels.shape);
  const agrees = (name, limit) =>
    tensor(file, name, Float32Array).data.every((expected, i) => Math.abs(got[name].data[i] - expected) <= limit);
  if (!agrees("score", tolerance) || !agrees("probabilities", PROBABILITY_TOLERANCE)) {
    throw new Error("The bundle fails its self-test. Run `fobor check` on it.");
  }
}

async function main([bundle, ...paths]) {
  if (paths.length === 0) throw new Error("Usage: node score.js BUNDLE PHOTO...");
  const { format, content } = JSON.parse(readFileSync(join(bundle, "bundle.json"), "utf8"));
  if (format > NEWEST_FORMAT) throw new Error("The bundle's format is newer than this program.");
  const { classes, framing, calibration } = content;
  const thresholds = new Map(Object.entries(calibration.class_thresholds));
  const session = await InferenceSession.create(join(bundle, "graph.onnx"), { logSeverityLevel: 3 });
  await selfTest(session, bundle, content.probe_tolerance);

  for (const path of paths) {
    try {
      const { width, height, rgb } = frame(await decode(path, framing.region), framing);
      const { score, probabilities } = await run(session, rgb, [1, height, width, 3]);
      // Step 6.
      const label = classes[probabilities.data.indexOf(Math.max(...probabilities.data))];
      const isKnown = score.data[0] >= (thresholds.get(label) ?? calibration.threshold);
      console.log([path, label, score.data[0], isKnown ? "known" : "unknown"].join("\t"));
    } catch (error) {
      console.log(`${path}\t\t\terror`);
      console.error(`${path}: ${error.message}`);
      process.exitCode = 1;
    }
  }
}

await main(process.argv.slice(2)).catch((error) => {
  console.error(error.message);
  process.exitCode = 2;
});
