"""Replicas of Tilework's server on Ray Serve, behind one address.

python examples/ray_serve.py HuggingFaceTB/SmolLM2-135M-Instruct --replicas 2 --weights int4
"""

import argparse

import tilework as tw
from tilework import settings
from tilework.server import ServerOptions, create_app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A name on the hub, or a folder that every machine has")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="The cores of each replica")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    given = parser.parse_args()
    api_key, is_local = settings.api_key(), given.host == "127.0.0.1"
    if not (is_local or api_key):
        parser.error("Another host than 127.0.0.1 needs a key. Set TILEWORK_API_KEY.")
    options = ServerOptions(name=given.model, api_key=api_key, checks_host=is_local)

    # Before Serve is imported and used, which would start a Ray that listens on every address.
    tw.cluster.connect()
    from ray import serve

    def build_app():
        """Runs in each replica, since a model cannot be sent."""
        model = tw.llm.load(given.model, weights=given.weights, threads=given.threads)
        return create_app(model, options)

    replicas = serve.deployment(
        serve.ingress(build_app)(),
        name="Tilework",
        num_replicas=given.replicas,
        # Serve's default of 5 would starve the batch.
        max_ongoing_requests=options.max_requests,
        max_queued_requests=options.max_requests,
        ray_actor_options={"num_cpus": given.threads},
    )
    serve.start(http_options={"host": given.host, "port": given.port})
    try:
        serve.run(replicas.bind(), name="tilework", blocking=True)
    except KeyboardInterrupt:
        pass
    finally:
        serve.delete("tilework")


if __name__ == "__main__":
    main()
