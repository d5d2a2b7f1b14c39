// Numbers with their units.

export const number = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (part, whole) => `${Math.round((100 * part) / whole)}%`;

export function duration(seconds) {
  const milliseconds = +(seconds * 1000).toPrecision(3);
  return milliseconds >= 1000 ? `${+seconds.toPrecision(3)} s` : `${+milliseconds.toFixed(2)} ms`;
}

export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return `${+(value / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
