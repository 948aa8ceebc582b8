"""A web server on loopback that counts what it serves and can misbehave. It also answers as the Hugging Face Hub."""

import contextlib
import hashlib
import json
import re
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPOSITORY = "datasets/owner/name"
MODEL = "owner/model"
PAGE = 2


def make_certificate(folder):
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    command += ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1", "-days", "2"]
    subprocess.run([*command, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.commits, self.requests = {}, {}, []
        self.served = 0
        """Bytes of files."""
        self.ranges = self.sizes = self.heads = self.offers_ranges = True
        self.version = "ETag"
        self.most = None
        """Drops the connection after this many bytes of an answer."""
        self.token = None
        self.before = lambda handler: None
        """Sees each request first, and may return a status to answer with, or a status and headers."""
        self.adjust = lambda handler, headers: None
        """May change the headers of an answer with a file."""
        self.lock = threading.Lock()

    def commit(self):
        """The hash of the files as they are now."""
        head = hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()
        self.commits[head] = dict(self.files)
        return head

    def limit_rate(self, monkeypatch, headers, seconds, where=""):
        """Answers paths with `where` by 429 until a client sleeps that long. Returns the sleeps, which take no time."""
        sleeps, sleep = [], time.sleep
        monkeypatch.setattr(time, "sleep", lambda pause: sleep(pause) if pause < seconds else sleeps.append(pause))
        self.before = lambda handler: (429, headers) if where in handler.path and not sleeps else None
        return sleeps

    def handle_error(self, request, address):
        pass


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        return self.do_GET() if self.server.heads else self.answer(403)

    def do_GET(self):
        server = self.server
        server.requests.append((self.command, self.path, self.headers.get("Authorization")))
        if refusal := server.before(self):
            status, headers = refusal if isinstance(refusal, tuple) else (refusal, {})
            return self.answer(status, headers=headers)
        path = unquote(urlsplit(self.path).path)
        if MODEL in path:
            return self.model(path.partition(MODEL)[2])
        if REPOSITORY in path:
            return self.hub(path.partition(REPOSITORY)[2])
        if blob := re.fullmatch(r"/blobs/(\w+)/(.*)", path):
            return self.file(server.commits[blob[1]][blob[2]])
        return self.file(server.files[path[1:]]) if path[1:] in server.files else self.answer(404)

    def answer(self, status, body=b"", headers=()):
        self.send_response_only(status)
        for name, value in {"Date": self.date_time_string(), "Content-Length": len(body), **dict(headers)}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def file(self, data):
        server, status = self.server, 200
        versions = {"ETag": f'"{hashlib.sha1(data).hexdigest()[:9]}"', "Last-Modified": "Sat, 01 Jan 2000 00:00:00 GMT"}
        headers = {server.version: versions[server.version]} if server.version else {}
        headers["Accept-Ranges"] = "bytes" if server.offers_ranges else None
        if server.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            start, last = int(asked[1]), min(int(asked[2]), len(data) - 1)
            if start > last:
                return self.answer(416, headers={"Content-Range": f"bytes */{len(data)}"})
            headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
            status, data = 206, data[start : last + 1]
        headers["Content-Length"] = len(data) if server.sizes else None
        server.adjust(self, headers)
        sent = data[: server.most]
        if not server.sizes:
            headers["Connection"] = "close"
        self.close_connection = len(sent) < len(data)
        with server.lock:
            server.served += len(sent) * (self.command == "GET")
        return self.answer(status, sent, headers)

    def model(self, path):
        server = self.server
        action, commit, inside = [*path[1:].split("/", 2), "", ""][:3]
        commit = server.commit() if commit in ("main", "") else commit
        if commit not in server.commits:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = server.commits[commit]
        if action == "tree":
            entries = [{"type": "file", "path": name, "oid": "1" * 40, "size": len(files[name])} for name in files]
            return self.answer(200, json.dumps(entries).encode())
        if action != "resolve":
            info = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, json.dumps(info).encode())
        if inside not in files:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(files[inside]).hexdigest()}"'}
        return self.answer(200, files[inside], headers)

    def hub(self, path):
        server = self.server
        if server.token and self.headers.get("Authorization") != f"Bearer {server.token}":
            return self.answer(401)
        head = server.commit()
        action, commit, inside = [*path[1:].split("/", 2), "", ""][:3]
        commit = head if commit in ("main", "") else commit
        if commit not in server.commits:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        if action == "resolve":
            location = f"{getattr(server, 'blob_url', server.url)}/blobs/{commit}/{self.path.split('/', 6)[6]}"
            return self.answer(302, headers={"Location": location})
        if action != "tree":
            return self.answer(200, json.dumps({"id": "owner/name", "sha": commit}).encode())
        query, entries = parse_qs(urlsplit(self.path).query), {}
        deep, folder = query.get("recursive", [""])[0].lower() == "true", inside and inside + "/"
        for name, data in sorted(server.commits[commit].items()):
            if name.startswith(folder) and "/" in name[len(folder) :] and not deep:
                name = folder + name[len(folder) :].partition("/")[0]
                entries[name] = {"type": "directory", "path": name, "oid": "0" * 40, "size": 0}
            elif name.startswith(folder):
                entries[name] = {"type": "file", "path": name, "oid": hashlib.sha1(data).hexdigest(), "size": len(data)}
                if len(data) > 10_000:
                    lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
                    entries[name]["lfs"] = lfs
        if not entries:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        start = int(query.get("cursor", [0])[0])
        more = f'<{server.url}{urlsplit(self.path).path}?recursive={deep}&cursor={start + PAGE}>; rel="next"'
        page = json.dumps(list(entries.values())[start : start + PAGE]).encode()
        return self.answer(200, page, {"Link": more if start + PAGE < len(entries) else None})


@contextlib.contextmanager
def running(certificate=None):
    with Server() as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        server.url = f"http{'s' * bool(certificate)}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
