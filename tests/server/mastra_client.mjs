// Makes each call of Mastra's own client, and prints what came back. Arguments: the server's address, and its token.
import { writeFileSync } from "node:fs";
import { MastraClient } from "@mastra/client-js";
import { z } from "zod";

const [baseUrl, token, gate] = process.argv.slice(2);
const client = new MastraClient({ baseUrl, headers: { Authorization: `Bearer ${token}` } });
const agent = client.getAgent("main"), seen = {};
const memory = (thread) => ({ memory: { thread, resource: "u1" } });
const refusal = (call) => call.then(() => null, (error) => `${error.status} ${error.body.error}`);
const locate = { id: "locate", description: "Where.", inputSchema: z.object({}), execute: async () => "Paris" };

async function read(stream, onChunk = () => {}) {
  const chunks = [];
  await (await stream).processDataStream({ onChunk: async (chunk) => { chunks.push(chunk); await onChunk(chunk); } });
  const text = chunks.map((each) => (each.type === "text-delta" ? each.payload.text : "")).join("");
  return { text, types: chunks.map((each) => each.type), last: chunks.at(-1) };
}

seen.agents = Object.keys(await client.listAgents());
seen.model = (await agent.details()).modelId;
seen.stream = await read(agent.stream("hello", { ...memory("t1"), modelSettings: { temperature: 0.5 } }));
seen.untilIdle = await read(
  agent.streamUntilIdle("use job", { ...memory("t2"), maxIdleMs: 60_000 }),
  (chunk) => chunk.type === "finish" && writeFileSync(gate, ""),
);
seen.object = (await agent.generate("city", { structuredOutput: { schema: z.object({ city: z.string() }) } })).object;
seen.clientStream = (await read(agent.stream("use locate", { ...memory("t3"), clientTools: { locate } }))).text;
seen.clientGenerate = (await agent.generate("use locate", { ...memory("t4"), clientTools: { locate } })).text;

seen.legacy = [];
const legacy = await agent.streamLegacy({ messages: "use echo", temperature: 0.2 });
await legacy.processDataStream({
  onTextPart: (text) => seen.legacy.push(text),
  onToolResultPart: (part) => seen.legacy.push(part.result),
  onFinishMessagePart: (part) => seen.legacy.push(part.finishReason),
});
seen.generateLegacy = (await agent.generateLegacy({ messages: "hello", threadId: "t1", resourceId: "u1" })).text;

// One answer has two calls that need approval.
const about = ({ last }) => ({ runId: last.runId, toolCallId: last.payload.toolCallId });
seen.asked = await read(agent.stream("use risky twice"));
seen.approved = await read(agent.approveToolCall(about(seen.asked)));
seen.declined = await read(agent.declineToolCall({ ...about(seen.approved), reason: "Once is enough" }));

const aborting = new AbortController(), slow = { ...memory("t5"), abortSignal: aborting.signal };
await read(agent.stream("slowly", slow), async (chunk) => {
  if (chunk.type !== "text-delta") return;
  seen.queued = (await agent.queueMessage({ message: "later", threadId: "t5", resourceId: "u1" })).runId === chunk.runId;
  aborting.abort();
}).catch(() => {});
seen.sent = (await agent.sendMessage({ message: "hello", threadId: "t6", resourceId: "u2" })).accepted;

await client.createMemoryThread({ threadId: "t7", resourceId: "u3", agentId: "main", title: "Old" });
const made = client.getMemoryThread({ threadId: "t7", agentId: "main" });
seen.updated = await made.update({ title: "New", metadata: { a: 1 }, resourceId: "u3" });
await made.delete();
seen.deleted = await refusal(made.get());
seen.threads = await client.listMemoryThreads({ resourceId: "u1", agentId: "main", perPage: 2 });
seen.messages = await client.getMemoryThread({ threadId: "t1", agentId: "main" }).listMessages({ perPage: 3 });
seen.tasks = await client.listBackgroundTasks({ threadId: "t2" });
seen.task = await client.getBackgroundTask(seen.tasks.tasks[0].id);

seen.unknownOption = await refusal(agent.generate("hello", { scorers: {} }));
seen.failure = await refusal(agent.generate("fail"));
seen.noToken = await refusal(new MastraClient({ baseUrl }).listAgents());
console.log(JSON.stringify(seen));
