// Numbers as people read them. What is unknown or withheld is a dash.

const known = (format) => (value) => (value == null ? "–" : format(value));
const whole = new Intl.NumberFormat("en");
const digits = (value, count) => String(Number(value.toPrecision(count)));

export const count = known((value) => whole.format(value));

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const figure = known((value) => {
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e6)) return Number(value.toPrecision(3)).toExponential().replace("+", "");
  return size >= 1000 ? count(Math.round(value)) : digits(value, 4);
});

function scaled(value, units, from) {
  const [size, unit] = units.find(([size]) => value >= from * size) ?? units.at(-1);
  return `${digits(value / size, 3)} ${unit}`;
}

const BYTES = [
  [1e12, "TB"],
  [1e9, "GB"],
  [1e6, "MB"],
  [1e3, "kB"],
  [1, "B"],
];
const TIMES = [
  [86400, "days"],
  [3600, "h"],
  [60, "min"],
  [1, "s"],
];

// What the ticks of an axis may go up by.
const steps = (...powers) => powers.flatMap((power) => [power, 2 * power, 5 * power]);
export const WHOLE_STEPS = steps(1, 10, 100, 1e3, 1e4, 1e5, 1e6);
export const TIME_STEPS = [...steps(0.001, 0.01, 0.1, 1, 10), 120, 300, 600, 1200, ...steps(3600, 86400, 864e3, 864e4)];

export const bytes = known((value) => scaled(value, BYTES, 1));

export const duration = known((seconds) =>
  seconds > 0 && seconds < 1 ? `${digits(seconds * 1000, 2)} ms` : scaled(seconds, TIMES, 2),
);

export function roughly(seconds) {
  const [size, unit] = TIMES.find(([size]) => seconds >= 2 * size) ?? TIMES.at(-1);
  return `${Math.max(0, Math.round(seconds / size))} ${unit}`;
}

export const ago = (moment, now) => (moment == null ? "–" : now - moment < 2 ? "now" : `${roughly(now - moment)} ago`);
