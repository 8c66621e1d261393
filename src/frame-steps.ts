/** Which frame comes next, for the arrows and for Play. */

import type { Values } from "./protocol";

// Of a longer run, Play shows only every so many frames.
const MOST_PLAYED = 200;

export const playStride = (frames: number) => Math.ceil(frames / MOST_PLAYED);

/** The position `by` frames from `now`. It stops at the first frame, and is null past the last. */
export function frameFrom(frames: Values, now: number, by: number): number | null {
  if (by < 0)
    return frames[Math.max(0, frames.findLastIndex((frame) => frame < now) + by + 1)] ?? null;
  const next = frames.findIndex((frame) => frame > now);
  return next < 0 ? null : (frames[next + by - 1] ?? null);
}
