// Calls to the service. Every path is relative, so the page works under any route_prefix.

const STORED = `rlserve key ${location.pathname}`;
let key = "";
try {
  key = sessionStorage.getItem(STORED) ?? "";
} catch {
  // The browser forbids storage, so the key lasts until a reload.
}

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  try {
    if (key) sessionStorage.setItem(STORED, key);
    else sessionStorage.removeItem(STORED);
  } catch {
    // As above.
  }
}

// Gives the reply's headers and its body as a Blob. An error has the service's own message and `status`, if it has one.
export async function call(path, timeout, { headers, ...options } = {}) {
  let reply, body;
  try {
    reply = await fetch(path, {
      ...options,
      headers: { ...headers, ...(key && { Authorization: `Bearer ${key}` }) },
      signal: AbortSignal.timeout(Math.ceil(1000 * timeout)),
    });
    body = await reply.blob();
  } catch (error) {
    throw new Error(error.name === "TimeoutError" ? `No answer in ${timeout} s.` : "The service can't be reached.");
  }
  if (reply.ok) return { headers: reply.headers, body };
  let message = `The server answered with status ${reply.status}.`;
  try {
    message = JSON.parse(await body.text()).error.message;
  } catch {
    // A proxy answered in the service's place.
  }
  throw Object.assign(new Error(message), { status: reply.status });
}
