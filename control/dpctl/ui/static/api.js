// Asking the local server.

import { currentView } from "./view.js";

const NO_SERVER = "The command that served this page has ended. Run it again, and open the URL that it prints.";
const WRONG_TOKEN = "This link lacks the right token. Open the URL that the command has printed.";
// A slow answer has cost the nodes much, so the pause after it is longer.
const PAUSE_PER_WAIT = 4;

export async function ask(what, parameters) {
  const headers = { Authorization: `Bearer ${encodeURIComponent(currentView().token)}` };
  const response = await fetch(`api/${what}?${new URLSearchParams(parameters)}`, { headers }).catch(() => null);
  if (!response) throw new Error(NO_SERVER);
  if (response.status === 401) throw new Error(WRONG_TOKEN);
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

// Asks again and again while the page is visible, until the function that it returns is called.
export function poll(what, parameters, seconds, onAnswer, onError) {
  let isStopped = false;
  const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));
  (async () => {
    while (!isStopped) {
      const began = performance.now();
      await ask(what, parameters).then(
        (answer) => isStopped || onAnswer(answer),
        (error) => isStopped || onError(error),
      );
      await sleep(Math.max(seconds * 1000, PAUSE_PER_WAIT * (performance.now() - began)));
      while (document.hidden && !isStopped) await sleep(500);
    }
  })();
  return () => { isStopped = true; };
}
