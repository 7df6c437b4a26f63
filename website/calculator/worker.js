// Runs cutegemm.lab.calculator.page in Pyodide, off the page's thread.
import { loadPyodide } from "./pyodide.mjs";

const here = (name) => new URL(name, import.meta.url).href;

async function download(name) {
  const response = await fetch(here(name));
  if (!response.ok) throw new Error(`${name}: ${response.status}`);
  return response.blob();
}

async function start() {
  // Pyodide waits for ever if its own download of the .wasm fails, so that is cached first.
  const names = ["wheels.json", "cutegemm.zip", "pyodide.asm.wasm"];
  const [wheels, sources] = await Promise.all(names.map(download));
  const python = await loadPyodide({ packages: JSON.parse(await wheels.text()).map(here) });
  python.unpackArchive(await sources.arrayBuffer(), "zip");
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
