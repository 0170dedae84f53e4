"""Puts Flow-GRPO's GenEval scorer, whose own server speaks only pickle, behind the JSON that rlserve sends.

It calls the scorer directly, so nothing is pickled. Copy this file into a clone of yifan123/reward-server, and start it
in that project's environment, in place of its `app_geneval`:

    gunicorn "geneval_json:create_app()"

The reward is then `http://127.0.0.1:18085#metric=score`. For another scorer, change `load_scorer`.
"""

import base64
import io
import json

from PIL import Image


def load_scorer():
    """Gives a function from PIL images, prompts and metadata to a dict of numbers for each image."""
    from reward_server.gen_eval import load_geneval

    geneval = load_geneval()

    def score(images, prompts, metadata):
        # GenEval reads a whole row of its prompt file, and rlserve sends the prompt apart from the other columns.
        rows = [{**row, "prompt": prompt} for prompt, row in zip(prompts, metadata, strict=True)]
        scores, correct, strictly_correct, *_ = geneval(images, rows, False)
        return [
            {"score": float(each), "accuracy": float(loose), "strict_accuracy": float(strict)}
            for each, loose, strict in zip(scores, correct, strictly_correct, strict=True)
        ]

    return score


def create_app():
    """A WSGI application. If the scorer raises, the server logs that and replies with status 500."""
    score = load_scorer()

    def app(environ, start_response):
        requests = json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])))["requests"]
        turns = [request["history"][-1] for request in requests]  # an edit's source would come before it
        images = [Image.open(io.BytesIO(base64.b64decode(turn["image_b64"])), formats=["PNG"]) for turn in turns]
        results = score(images, [turn["text"] for turn in turns], [request["metadata"] for request in requests])
        start_response("200 OK", [("Content-Type", "application/json")])
        return [json.dumps({"results": [{"geneval": metrics} for metrics in results]}).encode()]

    return app
