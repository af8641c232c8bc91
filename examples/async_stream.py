"""Stream chat replies from asyncio. Each step runs in a thread, so the event loop stays free to cancel one.

Usage: python examples/async_stream.py [MODEL]
"""

import asyncio
import contextlib
import sys

import genloop


async def pieces(stream):
    """The text of each step. However the loop over it ends, the chat keeps the reply so far."""
    try:
        while step := await asyncio.to_thread(next, stream, None):
            yield step.text
    finally:
        await asyncio.to_thread(stream.cancel)  # waits for a step that is under way


async def answer(chat, question, max_tokens, started):
    async with contextlib.aclosing(pieces(chat.stream(question, max_tokens=max_tokens))) as reply:
        async for text in reply:
            print(text, end="", flush=True)
            started.set()


async def main(chat):
    started = asyncio.Event()
    story = asyncio.create_task(answer(chat, "Tell me a long story.", 400, started))
    await started.wait()
    story.cancel()  # the user has changed their mind
    await asyncio.wait([story])
    print(" [interrupted]")
    await answer(chat, "No, just name the capital of France.", 20, started)
    print()


model = genloop.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
chat = genloop.Chat(model)
asyncio.run(main(chat))
