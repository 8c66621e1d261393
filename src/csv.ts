export type Rows = (string | number | boolean)[][];

function field(value: Rows[number][number]): string {
  if (typeof value !== "string") return String(value);
  // A spreadsheet runs a cell that starts like a formula, unless an apostrophe leads.
  const text = /^([\t\r]|\s*[=+\-@])/.test(value) ? `'${value}` : value;
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

export const toCsv = (rows: Rows) => rows.map((row) => `${row.map(field).join(",")}\r\n`).join("");
