// Reads and writes PNGs that have 8 bits a channel, no palette and no interlacing.

import { deflateSync, inflateSync } from "node:zlib";

/** @typedef {{width: number, height: number, channels: number, pixels: Uint8Array}} Image */

const SIGNATURE = Buffer.from("89504e470d0a1a0a", "hex");
// By colour type: grey, RGB, grey with alpha and RGBA.
const CHANNELS = [1, 0, 3, 0, 2, 0, 4];
const MAX_PIXELS = 25_000_000;

/** @param {Buffer} file @returns {Image} */
export function decode(file) {
  if (file.length < 33 || !SIGNATURE.equals(file.subarray(0, 8))) throw new Error("the image is not a PNG");
  const [width, height, channels] = [file.readUInt32BE(16), file.readUInt32BE(20), CHANNELS[file[25]]];
  if (file[24] !== 8 || !channels || file[28] !== 0) {
    throw new Error("the PNG must have 8 bits a channel, no palette and no interlacing");
  }
  if (!width || !height || width * height > MAX_PIXELS) throw new Error(`the PNG must have 1 to ${MAX_PIXELS} pixels`);

  const data = [];
  for (let at = 8; at + 8 <= file.length; at += 12 + file.readUInt32BE(at)) {
    const isData = file.toString("latin1", at + 4, at + 8) === "IDAT";
    if (isData) data.push(file.subarray(at + 8, at + 8 + file.readUInt32BE(at)));
  }
  const stride = width * channels;
  const rows = inflateSync(Buffer.concat(data), { maxOutputLength: (stride + 1) * height });
  if (rows.length < (stride + 1) * height) throw new Error("the PNG is cut short");

  const pixels = new Uint8Array(stride * height);
  for (let y = 0, from = 0, to = 0; y < height; y++) {
    const predict = FILTERS[rows[from++]];
    if (!predict) throw new Error("the PNG has an unknown filter");
    for (let x = 0; x < stride; x++, to++) {
      const left = x < channels ? 0 : pixels[to - channels];
      const up = y === 0 ? 0 : pixels[to - stride];
      const corner = x < channels || y === 0 ? 0 : pixels[to - stride - channels];
      pixels[to] = rows[from++] + predict(left, up, corner);
    }
  }
  return { width, height, channels, pixels };
}

/** @type {((left: number, up: number, corner: number) => number)[]} */
const FILTERS = [
  () => 0,
  (left) => left,
  (_, up) => up,
  (left, up) => (left + up) >> 1,
  (left, up, corner) => {
    const off = (/** @type {number} */ value) => Math.abs(left + up - corner - value);
    return off(left) <= off(up) && off(left) <= off(corner) ? left : off(up) <= off(corner) ? up : corner;
  },
];

/** @param {Image} image */
export function encode({ width, height, channels, pixels }) {
  const stride = width * channels;
  const rows = Buffer.alloc((stride + 1) * height);
  for (let y = 0; y < height; y++) rows.set(pixels.subarray(y * stride, (y + 1) * stride), y * (stride + 1) + 1);
  const head = Buffer.concat([word(width), word(height), Buffer.of(8, CHANNELS.indexOf(channels), 0, 0, 0)]);
  return Buffer.concat([SIGNATURE, chunk("IHDR", head), chunk("IDAT", deflateSync(rows)), chunk("IEND", Buffer.of())]);
}

/** @param {string} type @param {Buffer} data */
function chunk(type, data) {
  const content = Buffer.concat([Buffer.from(type), data]);
  let crc = ~0;
  for (const byte of content) {
    crc ^= byte;
    for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
  }
  return Buffer.concat([word(data.length), content, word(~crc >>> 0)]);
}

/** @param {number} value */
function word(value) {
  const bytes = Buffer.alloc(4);
  bytes.writeUInt32BE(value);
  return bytes;
}
