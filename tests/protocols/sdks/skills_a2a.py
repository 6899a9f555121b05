"""An A2A agent that does what its message says, at each `PORT,BINDING,stream|poll` of its arguments."""

import asyncio
import os
import sys

import uvicorn
from a2a import types
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette

IS_CURRENT = os.environ["SDK_MAJOR"] == "current"

if IS_CURRENT:
    from a2a.helpers import get_data_parts, new_data_part, new_text_message, new_text_part
    from a2a.helpers import new_task_from_user_message as new_task
    from a2a.server import routes

    def link():
        return types.Part(url="https://example.com/a.png", media_type="image/png")
else:
    from a2a.server.apps import A2ARESTFastAPIApplication, A2AStarletteApplication
    from a2a.utils import get_data_parts, new_task
    from a2a.utils import new_agent_text_message as new_text_message

    def new_text_part(text):
        return types.Part(types.TextPart(text=text))

    def new_data_part(data):
        return types.Part(types.DataPart(data=data))

    def link():
        return types.Part(
            types.FilePart(file=types.FileWithUri(uri="https://example.com/a.png", mime_type="image/png"))
        )


class Obedient(AgentExecutor):
    def __init__(self):
        self.log = []

    async def execute(self, context, event_queue):
        text, data, task = context.get_user_input(), get_data_parts(context.message.parts), context.current_task
        if text == "history":
            return await event_queue.enqueue_event(new_text_message(" ".join(self.log) or "none"))
        if task is None:
            task = new_task(context.message)
            await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, task.id, task.context_id)

        def saying(text):
            return updater.new_agent_message([new_text_part(text)])

        if text == "ask":
            return await updater.requires_input(saying("Which one?"), **({} if IS_CURRENT else {"final": True}))
        if text in ["fail", "reject"]:
            return await (updater.failed if text == "fail" else updater.reject)(saying("no funds"))
        await updater.start_work(saying("thinking"))
        if text == "hang":
            self.log.append("hanging")
            await asyncio.Event().wait()
        await asyncio.sleep(0.05)
        if data:
            await updater.add_artifact([new_data_part({"got": data[0]}), link()], "a", name="result")
        else:
            metadata = context.message.metadata or {}
            said = {"context": task.context_id, "skill": "skill" in metadata and metadata["skill"]}.get(text)
            await updater.add_artifact([new_text_part(said or text.upper())], "a", name="result")
            await updater.add_artifact([new_text_part("!")], "a", append=True)
        await updater.complete()

    async def cancel(self, context, event_queue):
        self.log.append("cancelled")
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def app(port, binding, manner):
    url = f"http://127.0.0.1:{port}/api"
    members = {
        "name": "a",
        "description": "Obeys",
        "version": "1",
        "default_input_modes": [],
        "default_output_modes": [],
        "skills": [types.AgentSkill(id="shout", name="Shout", description="Shouts", tags=["text"], examples=["hi"])],
        "capabilities": types.AgentCapabilities(streaming=manner == "stream"),
    }
    if IS_CURRENT:
        interface = types.AgentInterface(url=url, protocol_binding=binding, protocol_version="1.0")
        card = types.AgentCard(supported_interfaces=[interface], **members)
        handler = DefaultRequestHandler(agent_executor=Obedient(), task_store=InMemoryTaskStore(), agent_card=card)
        if binding == "JSONRPC":
            served = routes.create_jsonrpc_routes(handler, "/api")
        else:
            served = routes.create_rest_routes(handler, path_prefix="/api")
        return Starlette(routes=[*routes.create_agent_card_routes(card), *served])
    card = types.AgentCard(url=url, preferred_transport=binding, **members)
    handler = DefaultRequestHandler(Obedient(), InMemoryTaskStore())
    if binding == "JSONRPC":
        return A2AStarletteApplication(card, handler).build(rpc_url="/api")
    with_card = A2AStarletteApplication(card, None).build(rpc_url="/unused")
    with_card.mount("/api", A2ARESTFastAPIApplication(card, handler).build())
    return with_card


async def main(agents):
    configs = [uvicorn.Config(app(*agent), port=int(agent[0]), log_level="warning") for agent in agents]
    await asyncio.gather(*(uvicorn.Server(config).serve() for config in configs))


asyncio.run(main([argument.split(",") for argument in sys.argv[1:]]))
