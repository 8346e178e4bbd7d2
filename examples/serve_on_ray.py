"""serve.py's server as a Ray Serve deployment. Each replica has slots of its own, and keeps a stream to its end.

pip install transformers 'ray[serve]' websockets
python examples/serve_on_ray.py kyutai/mimi --replicas 2
"""

import ray
import serve as example
import torch
from fastapi import FastAPI
from ray import serve


@serve.deployment
@serve.ingress()
class Replica(example.CodecServer):
    def __serve_build_asgi_app__(self) -> FastAPI:
        return self.api


def start(model: str, host: str, port: int, streams: int, replicas: int) -> None:
    ray.cloudpickle.register_pickle_by_value(example)  # so the cluster's machines need no copy of it
    serve.start(http_options={"host": host, "port": port})
    deployment = Replica.options(
        num_replicas=replicas,
        max_ongoing_requests=streams,  # so a full replica is passed over
        max_queued_requests=streams,  # and past that a client is refused
        ray_actor_options={"num_gpus": int(torch.cuda.is_available())},
    )
    serve.run(deployment.bind(model, streams))


if __name__ == "__main__":
    options = example.parser()
    options.description = __doc__
    options.add_argument("--replicas", type=int, default=2)
    start(**vars(options.parse_args()))
    input("Serving. Press Enter to stop.\n")
