// A worker thread that shrinks one PNG, by averaging the pixels that each new pixel covers.

import { parentPort, workerData } from "node:worker_threads";

import { decode, encode } from "./png.mjs";

const { image, width: wanted = 64 } = workerData ?? {};
if (typeof image !== "string") throw new Error("`params.image` must be a PNG in base64");
if (!Number.isInteger(wanted) || wanted < 1) throw new Error("`params.width` must be a positive integer");

const source = decode(Buffer.from(image, "base64"));
const { channels } = source;
const width = Math.min(wanted, source.width);
const height = Math.max(1, Math.round((source.height * width) / source.width));
const pixels = new Uint8Array(width * height * channels);

for (let y = 0; y < height; y++) {
  const [top, bottom] = [y, y + 1].map((row) => Math.floor((row * source.height) / height));
  for (let x = 0; x < width; x++) {
    const [left, right] = [x, x + 1].map((column) => Math.floor((column * source.width) / width));
    for (let channel = 0; channel < channels; channel++) {
      let sum = 0;
      for (let row = top; row < bottom; row++) {
        for (let column = left; column < right; column++) {
          sum += source.pixels[(row * source.width + column) * channels + channel];
        }
      }
      pixels[(y * width + x) * channels + channel] = Math.round(sum / ((bottom - top) * (right - left)));
    }
  }
}

parentPort?.postMessage({ width, height, image: encode({ width, height, channels, pixels }).toString("base64") });
