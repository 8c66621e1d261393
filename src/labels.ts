/** Shortening paths so that they still differ. */

/** About how wide a letter of a label is, in pixels. */
export const LETTER_WIDTH = 5.8;

/**
 * Paths are cut into words. First those go that tell no path from another, and then the longest of
 * the rest lose their ends. Numbers stay whole, and so does what it takes to tell words apart.
 */
export function distinctLabels(paths: readonly string[], most: number): string[] {
  const split = paths.map((path) => path.match(/[/_.]?[^/_.]+|[/_.]/g) ?? []);
  const following = new Map<string, Set<string>>();
  for (const words of split) {
    let before = "";
    for (const word of words) {
      following.set(before, (following.get(before) ?? new Set<string>()).add(word));
      before += word;
    }
  }
  // The name of a backbone that holds nearly all says little, though it has rivals.
  const bulk = split[split.length >> 1]?.[0];
  const isBulk = split.filter(([first]) => first === bulk).length > 0.8 * split.length;
  return split.map((words, index) => {
    if ((paths[index] as string).length <= most) return words.join("");
    let before = "";
    const parts = words.map((word) => {
      const rivals = following.get(before) as Set<string>;
      before += word;
      return { word, rivals, length: word.length };
    });
    let cutMark = "…";
    const text = () =>
      parts
        .map(({ word, length }) =>
          length < word.length ? word.slice(0, length) + (length ? cutMark : "…") : word,
        )
        .join("")
        .replace(/…+/g, "…");
    const leading = parts.slice(0, -1);
    // A layer's name has no variable at its end.
    const isLayer = !paths[index]?.includes("/") && leading.some(({ rivals }) => rivals.size > 1);
    for (const part of isLayer ? parts : leading) {
      const isNeedless =
        part.rivals.size === 1 || (isBulk && part === parts[0] && part.word === bulk);
      if (isNeedless && !/\d/.test(part.word) && text().length > most) part.length = 0;
    }
    const shorten = (among: typeof parts, least: number) => {
      if (text().length <= most) return;
      const open = among.map((part) => ({ part, floor: Math.max(least, needed(part)) }));
      while (text().length > most) {
        const [longest] = open
          .filter(({ part, floor }) => part.length > floor)
          .sort((a, b) => b.part.length - a.part.length);
        if (!longest) break;
        longest.part.length--;
      }
    };
    // The variable's own name stays whole for as long as the rest can be read.
    shorten(leading, 4);
    // Where there is no room to mark a cut, letters are worth more.
    if (text().length > most) cutMark = "";
    shorten(parts, 2);
    return text();
  });
}

/** How many of a word's letters it takes to tell it from its rivals. */
function needed({ word, rivals }: { word: string; rivals: Set<string> }): number {
  if (/\d/.test(word)) return word.length;
  let length = 2;
  for (const rival of rivals) {
    while (rival !== word && length < word.length && rival.startsWith(word.slice(0, length)))
      length++;
  }
  return length;
}
