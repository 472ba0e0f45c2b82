"""An S3 server on loopback, which tests can hold up and cut off."""

import contextlib
import logging
import threading

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from tests.support.processes import DEADLINE


class S3(contextlib.ExitStack):
    """`variables` lead a client here and nowhere else.

    While `holds_parts` is set, no upload gets past its first part. While `down` is, all calls fail.
    """

    def __init__(self):
        super().__init__()
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.holds_parts = self.down = False
        self.refused_writes = 0
        self.answers = threading.Event()  # While it is clear, calls hang.
        self.answers.set()
        self.has_held, self._closed = threading.Event(), threading.Event()
        self._moto = DomainDispatcherApplication(create_backend_app)
        server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.callback(server.shutdown)
        self.callback(self._closed.set)
        self.callback(self.answers.set)
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def _serve(self, request, respond):
        self.answers.wait(DEADLINE)
        is_held = self.holds_parts and "partNumber=2" in request["QUERY_STRING"]
        if is_held:
            self.has_held.set()
            self._closed.wait(DEADLINE)
        if self.down or is_held:
            self.refused_writes += request["REQUEST_METHOD"] == "PUT"
            respond("503 Service Unavailable", [("Content-Length", "0")])
            return []
        return self._moto(request, respond)

    def make_bucket(self, name):
        """Call this with `variables` in the environment."""
        self.bucket, self.client = name, boto3.Session().client("s3")
        self.client.create_bucket(Bucket=name)

    def objects(self):
        found = self.client.list_objects_v2(Bucket=self.bucket)
        return [entry["Key"] for entry in found.get("Contents", ())]

    def uploads(self):
        return self.client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", [])

    def steps(self):
        """Returns the steps of the checkpoints that have been published."""
        keys = self.objects()
        folders = [key.removesuffix("manifest.json") for key in keys if "manifest.json" in key]
        whole = [own for own in folders if not any(f"{own}.unfinished" in key for key in keys)]
        return sorted(int(folder.split("-")[-2]) for folder in whole)
