// Keeps the page's state through a reload. It belongs to this tab, and to this server under a proxy's prefix.

const NAME = `elinvar 1 ${new URL(import.meta.url).pathname}`;

// False if the browser forbids it, or has no room.
export function save(part, value) {
  try {
    sessionStorage.setItem(`${NAME} ${part}`, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export function load(part) {
  try {
    return JSON.parse(sessionStorage.getItem(`${NAME} ${part}`));
  } catch {
    return null;
  }
}
