// Runs cutegemm.lab.calculator.page in Pyodide, off the page's thread.
import { loadPyodide } from "./pyodide.mjs";

const here = (name) => new URL(name, import.meta.url).href;

async function start() {
  const packages = (await (await fetch(here("wheels.json"))).json()).map(here);
  const [python, sources] = await Promise.all([
    loadPyodide({ packages }),
    fetch(here("cutegemm.zip")).then((response) => response.arrayBuffer()),
  ]);
  python.unpackArchive(sources, "zip");
  return python.pyimport("cutegemm.lab.calculator.page");
}

const started = start();

onmessage = async ({ data: { call, args }, ports: [reply] }) => {
  try {
    reply.postMessage(JSON.parse((await started)[call](...args)));
  } catch (error) {
    reply.postMessage({ failure: String(error) });
  }
};
