"""A set on a server in this process, and the requests that the page would make."""

import io
import json
import threading
from contextlib import contextmanager

import urllib3
from PIL import Image

from tests.pictures import encoded, scene
from tests.sets import write
from wdsgen.browser.models import Models
from wdsgen.browser.opened import BrowsedSet
from wdsgen.browser.server import Server

SIZES = [(300, 200), (200, 300), (64, 64), (600, 150)]
CLASSES = ["tabby", "poodle", "Zebra"]


def record(i):
    """What the sample with this number holds. Every seventh has no score."""
    colour, animal = ("red", "green", "Blue")[i % 3], ("cat", "dog")[i % 2]
    return {
        "key": f"k{i * 37 % 1000:03}",
        "caption": f"a {colour} {animal}, {'outdoors' if i % 5 else 'indoors'}, number {i}",
        "width": SIZES[i % 4][0],
        "height": SIZES[i % 4][1],
        "cls": i % 3,
        "aesthetic": None if i % 7 == 0 else i * 13 % 10 / 2,
    }


def write_photos(root, count=40, **options):
    files = [encoded(scene(*SIZES[i % 4], seed=i), "JPEG") for i in range(min(count, 40))]

    def sample(i):
        one = record(i)
        scores = {} if one["aesthetic"] is None else {"aesthetic": one["aesthetic"]}
        fields = {
            "jpg": files[i % 40],
            "caption.txt": one["caption"],
            "cls": one["cls"],
            "json": {"scores": scores},
        }
        return {"__key__": one["key"], **fields}

    return write(root, map(sample, range(count)), classes=CLASSES, **options)


class Client:
    def __init__(self, server):
        self.server, self.url, self._pool = server, server.url, urllib3.PoolManager(retries=False)

    def request(self, method, path, **options):
        return self._pool.request(method, path if "://" in path else self.url + path, **options)

    def ask(self, name, status=200, **values):
        headers = {"Content-Type": "application/json"}
        response = self.request("POST", f"api/{name}", body=json.dumps(values), headers=headers)
        assert response.status == status, response.data
        return response.json()

    def view(self, **view):
        about = self.ask("about", split=view.get("split", ""))
        return {name: about[name] for name in ("split", "version", "generation")} | view

    def tiles(self, **view):
        return self.ask("tiles", view=self.view(**view), first=0, count=500)["tiles"]

    def keys(self, **view):
        return [tile["key"] for tile in self.tiles(**view)]

    def histograms(self, **view):
        found = (self.ask("histograms", view=self.view(**view), of_tags=of_tags) for of_tags in (False, True))
        return {one["name"]: one["bars"] for some in found for one in some}

    def sample(self, key, split="train", **values):
        return self.ask("sample", split=split, key=key, **values)

    def media(self, name, sample, status=200, **values):
        place = {name: sample[name] for name in ("split", "version", "number")}
        response = self.request("GET", f"api/{name}", fields=place | values)
        assert response.status == status, response.data
        return response.data

    def picture(self, sample, side=2048, **values):
        return Image.open(io.BytesIO(self.media("picture", sample, side=side, **values)))

    def save(self, key, earlier, typed, status=200, split="train"):
        return self.ask("save", status, split=split, key=key, earlier=earlier, typed=typed)

    def selection(self, places=((0, 10**9),), **view):
        return {"view": self.view(**view), "places": places}

    def apply(self, selection, **action):
        """Gives the preview."""
        plan = self.ask("preview", selection=selection, action=action)
        self.ask("apply", selection=selection, action=action, base=plan["base"])
        return plan


@contextmanager
def served(url, *, read_only=False, vae=None, model=None, storage_options=None, port=0):
    browsed = BrowsedSet(url, storage_options, read_only)
    server = Server(browsed, Models(browsed.root, browsed.newest(), vae, model), port)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield Client(server)
    finally:
        server.stop()
        thread.join()
