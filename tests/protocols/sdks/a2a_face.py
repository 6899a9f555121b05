"""Uses faces in each binding, and prints what it saw. Usage: a2a_face.py '[[URL, SKILL, PAYLOAD], …]' HOOK"""

import asyncio
import itertools
import json
import os
import sys
import uuid
from typing import Any

import httpx
from a2a import types
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from google.protobuf.json_format import MessageToDict, ParseDict

IS_CURRENT = os.environ["SDK_MAJOR"] == "current"
CALLS, HOOK = json.loads(sys.argv[1]), sys.argv[2]


def plain(model: Any) -> Any:
    return MessageToDict(model) if IS_CURRENT else model.model_dump(mode="json", exclude_none=True)


async def send(client: Any, skill: str, payload: Any) -> list[Any]:
    """Gives the task's id, and each state that was seen."""
    message = {"messageId": str(uuid.uuid4()), "parts": [{"data": payload}], "metadata": {"skill": skill}}
    if not IS_CURRENT:
        events = client.send_message(types.Message(role="user", **message))
        seen = [(task.id, task.status.state.value) async for task, _ in events]
        return [seen[0][0], *(state for _, state in seen)]
    request = ParseDict({"message": {"role": "ROLE_USER", **message}}, types.SendMessageRequest())
    events = [next(iter(plain(event).values())) async for event in client.send_message(request)]
    return [events[0]["id"], *(event["status"]["state"] for event in events if "status" in event)]


async def use(client: Any, streaming: Any, skill: str, payload: Any) -> dict[str, Any]:
    get = types.GetTaskRequest if IS_CURRENT else types.TaskQueryParams
    cancel = types.CancelTaskRequest if IS_CURRENT else types.TaskIdParams
    (done, *sent), (_, *streamed), (waiting, *asked) = [
        await send(each, name, payload) for each, name in [(client, skill), (streaming, skill), (client, "unknown")]
    ]
    if IS_CURRENT:
        push = types.TaskPushNotificationConfig(task_id=done, id="p", url=HOOK)
        await client.create_task_push_notification_config(push)
    else:
        push = types.PushNotificationConfig(id="p", url=HOOK)
        await client.set_task_callback(types.TaskPushNotificationConfig(task_id=done, push_notification_config=push))
    try:
        missing = plain(await client.get_task(get(id="missing")))
    except Exception as error:
        missing = f"{type(error).__name__}: {error}"
    cancelled = plain(await client.cancel_task(cancel(id=waiting)))["status"]["state"]
    return {
        "states": [sent[-1], streamed[0], streamed[-1], asked[-1], cancelled],
        "parts": plain(await client.get_task(get(id=done)))["artifacts"][0]["parts"],
        "missing": missing,
    }


async def main() -> None:
    results = []
    async with httpx.AsyncClient(timeout=60) as http:
        for (url, *call), binding in itertools.product(CALLS, ["JSONRPC", "HTTP+JSON"]):
            card = await A2ACardResolver(http, url).get_agent_card()
            choice = {"supported_protocol_bindings" if IS_CURRENT else "supported_transports": [binding]}
            configs = [ClientConfig(streaming=each, httpx_client=http, **choice) for each in [False, True]]
            results.append(await use(*(ClientFactory(config).create(card) for config in configs), *call))
    print(json.dumps(results))


asyncio.run(main())
