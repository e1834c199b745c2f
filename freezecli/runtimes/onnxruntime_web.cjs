// Runs ONNX files in onnxruntime-web. It answers as child/serving.py does, in the messages of child/messages.py.
const fs = require("node:fs");
const path = require("node:path");

// The package is the user's: it is looked for from the current folder upwards, and on NODE_PATH.
const entry = require.resolve("onnxruntime-web", { paths: [process.cwd()] });
if (process.argv.includes("--find")) process.exit(0);

console.log = console.info = console.error; // standard output carries the messages
const ort = require(entry);
ort.env.wasm.numThreads = 1; // a page gets more only if it is cross-origin isolated
ort.env.logLevel = "fatal";

const ARRAYS = {
  bool: Uint8Array,
  float16: globalThis.Float16Array ?? Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
};

function read(count) {
  const bytes = new Uint8Array(count);
  for (let done = 0; done < count; ) {
    const got = fs.readSync(0, bytes, done, count - done);
    if (got === 0) process.exit(0); // the parent has finished
    done += got;
  }
  return bytes;
}

function write(bytes) {
  for (let done = 0; done < bytes.length; ) done += fs.writeSync(1, bytes, done);
}

function receive() {
  const header = JSON.parse(Buffer.from(read(Buffer.from(read(4)).readUInt32LE())).toString());
  const tensors = header.arrays.map(({ dtype, shape, bytes }) => {
    const data = read(bytes).buffer;
    return () => new ort.Tensor(dtype, new ARRAYS[dtype](data), shape);
  });
  return [header, tensors];
}

function send(header, tensors = []) {
  const arrays = tensors.map(({ type, dims, data }) => ({ dtype: type, shape: dims, bytes: data.byteLength }));
  const text = Buffer.from(JSON.stringify({ ...header, arrays }));
  const length = Buffer.alloc(4);
  length.writeUInt32LE(text.length);
  write(Buffer.concat([length, text]));
  for (const { data } of tensors) write(new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
}

let session;
let outputs;

async function load(loading) {
  await session?.release();
  session = undefined;
  const folder = path.dirname(loading.path);
  const externalData = loading.data_files.map((name) => ({ path: name, data: fs.readFileSync(path.join(folder, name)) }));
  const options = { executionProviders: ["wasm"], externalData, logSeverityLevel: 4 };
  session = await ort.InferenceSession.create(fs.readFileSync(loading.path), options);
  outputs = loading.outputs;
  send({});
}

async function run(names, tensors) {
  const feeds = Object.fromEntries(names.map((name, index) => [name, tensors[index]()]));
  const started = performance.now();
  const results = await session.run(feeds);
  const seconds = (performance.now() - started) / 1000;
  send({ seconds }, outputs.map((name) => results[name]));
}

async function serve() {
  send({ version: ort.env.versions.web });
  for (;;) {
    const [header, tensors] = receive();
    try {
      await (header.load ? load(header.load) : run(header.names, tensors));
    } catch (error) {
      // After a trap the module's memory is in no known state, so the parent is to start another process.
      if (error instanceof WebAssembly.RuntimeError) throw error;
      send({ error: String(error?.message ?? error) });
    }
  }
}

serve();
