// Rates and latencies over time. The sidecar keeps only totals, so the history starts when the page is opened.

const KEPT_MS = 10 * 60_000;
// Each point spans this many polls, so that a quiet peer has enough calls for a percentile.
const SPAN = 3;

let samples = [];

export const keyOf = (peer) => `${peer.side} ${peer.peer}`;

export function record(status, time) {
  const restarted = status.uptime_s < samples.at(-1)?.uptime;
  samples = samples.filter((sample) => !restarted && sample.time > time - KEPT_MS);
  const totals = new Map(status.peers.map((peer) => [keyOf(peer), peer.total]));
  for (const side of ["outbound", "inbound"]) {
    totals.set(
      side,
      status.peers.filter((peer) => peer.side === side).reduce((sum, peer) => add(sum, peer.total), ZERO),
    );
  }
  samples.push({ time, uptime: status.uptime_s, totals });
}

const ZERO = { calls: 0, errors: 0, latencies: [] };

/** `latencies` are `[milliseconds, count]`, for only those durations that have occurred. */
function add(one, other, sign = 1) {
  const latencies = new Map(one.latencies);
  for (const [ms, count] of other.latencies) latencies.set(ms, (latencies.get(ms) ?? 0) + sign * count);
  return { calls: one.calls + sign * other.calls, errors: one.errors + sign * other.errors, latencies: [...latencies] };
}

/** The points of a side, or of one peer by `keyOf`. */
export function points(key) {
  return samples.slice(1).map((sample, index) => {
    const earlier = samples[Math.max(0, index + 1 - SPAN)];
    const { calls, errors, latencies } = add(sample.totals.get(key) ?? ZERO, earlier.totals.get(key) ?? ZERO, -1);
    const seconds = sample.uptime - earlier.uptime;
    const [p50, p95, p99] = [0.5, 0.95, 0.99].map((rank) => percentile(latencies, rank));
    return { time: sample.time, calls: calls / seconds, errors: errors / seconds, p50, p95, p99 };
  });
}

function percentile(latencies, rank) {
  let left = rank * latencies.reduce((sum, [, count]) => sum + count, 0);
  for (const [ms, count] of latencies.toSorted(([one], [other]) => one - other)) {
    left -= count;
    if (count > 0 && left <= 0) return ms;
  }
  return null;
}
