"""A server on loopback that plays a judge or a scorer."""

import base64
import contextlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image
from pydantic import BaseModel, ValidationError


class Handler(BaseHTTPRequestHandler):
    """Records each request, and replies with what the server's `answer(path, body)` gives."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.requests.append((self.path, self.headers.get("Authorization"), body))
        reply = self.server.answer(self.path, body)
        status, headers, reply = reply if isinstance(reply, tuple) else (self.server.status, {}, reply)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            while self.server.trickles and not self.server.closed.wait(0.02):
                self.wfile.write(b" ")
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        server.requests = []
        server.status = 200
        server.trickles = False
        server.closed = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closed.set()
        server.shutdown()


def decoded(text):
    return np.array(Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]))


def scoring(path, body):
    return {"results": [{"a": {"b": int(decoded(each["history"][0]["image_b64"]).max())}} for each in body["requests"]]}


def frames_of(text):
    import av

    with av.open(io.BytesIO(base64.b64decode(text)), format="mp4") as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode()]), video.streams[0].average_rate


class Turn(BaseModel, extra="forbid"):
    text: str
    image_b64: str | None = None
    video_b64: str | None = None


class Item(BaseModel, extra="forbid"):
    history: list[Turn]
    required_rewards: list[str]
    metadata: dict | None = None


def edit_reward(turns):
    """As UniRL's EditReward does, it reads the first two turns, and gives null if there is only one."""
    if len(turns) < 2:
        return {"edit_following": None, "edit_quality": None}
    source, edit = (decoded(turn.image_b64).astype(int) for turn in turns[:2])
    return {"edit_following": -np.abs(edit - source).mean(), "edit_quality": edit.mean()}


def motion_reward(turns):
    frames, fps = frames_of(turns[-1].video_b64)
    return {"motion": frames[-1].mean() - frames[0].mean(), "frames": len(frames), "fps": float(fps)}


def as_unirl(path, body):
    """Keeps the contract of UniRL's reward service, with two rewards that need no model."""
    offered = {"editreward": edit_reward, "videoalign": motion_reward}
    try:
        items = [Item.model_validate(each) for each in body["requests"]]
    except ValidationError as error:
        return 422, {}, {"detail": str(error)}
    if path != "/score" or any(name not in offered for item in items for name in item.required_rewards):
        return 400, {}, {"detail": "unknown reward"}
    results = [{name: offered[name](item.history) for name in item.required_rewards} for item in items]
    return {"results": results, "errors": [{}] * len(items)}
