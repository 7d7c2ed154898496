// Requests to the server. A failure is an Error with the server's message, its `status` and its `details`.

const UNREACHABLE = "The server does not answer. Check that wdsgen browse is still running.";
// A browser makes six connections, and some must stay free for saving.
const PICTURES_AT_ONCE = 4;

async function request(url, options) {
  let response;
  try {
    response = await fetch(url, options);
  } catch {
    throw new Error(UNREACHABLE);
  }
  if (response.ok) return response;
  const isJson = response.headers.get("content-type") === "application/json";
  const details = isJson ? await response.json() : { error: await response.text() };
  throw Object.assign(new Error(details.error ?? response.statusText), { status: response.status, details });
}

export async function ask(name, values = {}) {
  const options = {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(values),
  };
  return (await request(`api/${name}`, options)).json();
}

const waiting = [];
let active = 0;

/**
 * Loads a picture or a clip into its element. Those that leave the page before their turn are never asked for.
 * Urgent ones go first.
 */
export function loadMedia(element, name, values, isUrgent = false) {
  const query = new URLSearchParams(Object.entries(values).filter(([, value]) => value !== undefined));
  return new Promise((resolve, reject) => {
    const job = async () => {
      if (!element.isConnected) return;
      const url = URL.createObjectURL(await (await request(`api/${name}?${query}`)).blob());
      if (!element.isConnected) return URL.revokeObjectURL(url);
      element.src = url;
      if (name === "picture")
        element
          .decode()
          .then(resolve, reject)
          .finally(() => URL.revokeObjectURL(url));
      else resolve(url);
    };
    waiting[isUrgent ? "unshift" : "push"](() => job().catch(reject));
    setTimeout(startJobs); // by then, the caller has put the element in the page
  });
}

function startJobs() {
  while (active < PICTURES_AT_ONCE && waiting.length) {
    active += 1;
    waiting
      .shift()()
      .finally(() => {
        active -= 1;
        startJobs();
      });
  }
}

/** Resolves once no picture is on its way, or after this long. */
export async function picturesLoaded(milliseconds) {
  const end = Date.now() + milliseconds;
  do await new Promise((resolve) => setTimeout(resolve, 30));
  while ((active || waiting.length) && Date.now() < end);
}
