// Vercel's AI SDK. The cases and the report are those of exercise.py.
import { readFileSync, writeFileSync } from "node:fs";
import { openai } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const asked = JSON.parse(readFileSync(new URL("asked.json", import.meta.url)));
const usual = { model: openai(process.env.MODEL), instructions: asked.system };
let cities;

const cases = {
  chat: async () => (await generateText({ ...usual, prompt: asked.question })).text,

  stream: () => Array.fromAsync(streamText({ ...usual, prompt: asked.question }).textStream),

  async tools() {
    const get_weather = tool({
      description: "The current weather in a city.",
      inputSchema: z.object({ city: z.string() }),
      execute: ({ city }) => {
        cities.push(city);
        return asked.forecast;
      },
    });
    return streamText({ ...usual, prompt: asked.weather, tools: { get_weather }, stopWhen: stepCountIs(4) }).text;
  },

  async structured() {
    const output = Output.object({ schema: z.object({ name: z.string(), age: z.number().int() }) });
    return (await generateText({ ...usual, prompt: asked.facts, output })).output;
  },
};

const outcomes = {};
for (const [name, run] of Object.entries(cases)) {
  cities = [];
  try {
    outcomes[name] = { value: await run(), cities };
  } catch (error) {
    outcomes[name] = { error: error.stack };
  }
}
writeFileSync(process.argv[2], JSON.stringify(outcomes));
