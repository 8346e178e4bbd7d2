// Each line of input is a shader as a JSON string. Each line of output is Dawn's objection to it, or null.
// The null back end needs no GPU, and the device has WebGPU's default limits.
import { createInterface } from "node:readline";
import { create } from "webgpu";

globalThis.gpu = create(["backend=null"]); // it must outlive the device
const device = await (await gpu.requestAdapter()).requestDevice();
for await (const line of createInterface({ input: process.stdin })) {
  device.pushErrorScope("validation");
  const module = device.createShaderModule({ code: JSON.parse(line) });
  device.createComputePipeline({ layout: "auto", compute: { module } });
  console.log(JSON.stringify((await device.popErrorScope())?.message ?? null));
}
process.exit();
