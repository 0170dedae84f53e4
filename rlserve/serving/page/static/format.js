// Numbers as people read them.

export function number(value, digits = 3) {
  const size = Math.abs(value);
  if (size >= 1e12 || (size > 0 && size < 1e-5)) return value.toLocaleString("en", { notation: "scientific", maximumSignificantDigits: digits });
  return value.toLocaleString("en", size >= 10 ** digits ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
}

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export const seconds = (value) => (value > 0 && value < 1 ? `${number(value * 1000)} ms` : `${number(value)} s`);

export function duration(value) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([each]) => value >= 2 * each) ?? [1, "s"];
  return `${Math.round(value / size)} ${unit}`;
}

export const ago = (value) => (value < 1 ? "now" : `${duration(value)} ago`);

export function bytes(value) {
  const [size, unit] = [[1e9, "GB"], [1e6, "MB"]].find(([each]) => value >= each) ?? [1e3, "kB"];
  return `${number(value / size)} ${unit}`;
}
