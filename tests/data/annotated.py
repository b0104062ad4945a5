"""Write small sets in each annotation format, with encoders that share no code with the readers."""

import base64
import io
import json
import zlib
from itertools import groupby

import numpy as np
from PIL import Image

HEIGHT, WIDTH = 20, 30
SIZE = HEIGHT, WIDTH


def write(root, files):
    """Write bytes, text or JSON. None is a black image."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (WIDTH, HEIGHT)).save(path)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return root


def encoded(pixels, file_format="PNG", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, file_format, **options)
    return buffer.getvalue()


def embedded(pixels):
    return base64.b64encode(encoded(pixels)).decode()


def block(left, top, right, bottom):
    pixels = np.zeros(SIZE, bool)
    pixels[top:bottom, left:right] = True
    return pixels


def corners(left, top, right, bottom, inset=0.25):
    """A quarter of a pixel inside a block's outline, every tool's rounding gives that block."""
    left, top, right, bottom = left + inset, top + inset, right - inset, bottom - inset
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def alternating(flat):
    return [0] * bool(flat[0]) + [len(list(run)) for _, run in groupby(flat)]


def starts_and_lengths(flat):
    runs = [list(run) for on, run in groupby(range(len(flat)), flat.__getitem__) if on]
    return " ".join(f"{run[0] + 1} {len(run)}" for run in runs)


def brush(alpha):
    """Label Studio's bits. Runs of one value are gathered, and written out one by one."""
    values = np.stack([alpha // 2, alpha // 3, alpha * 0, alpha], -1).ravel().tolist()
    bits = f"{len(values):032b}{7:05b}" + "".join(f"{width - 1:04b}" for width in (3, 4, 8, 16))
    runs = [list(run) for _, run in groupby(values)]
    for is_single, group in groupby(runs, lambda run: len(run) == 1):
        for run in [[own[0] for own in group]] if is_single else group:
            choice = next(i for i, width in enumerate((3, 4, 8, 16)) if len(run) <= 2**width)
            bits += f"{not is_single:d}{choice:02b}{len(run) - 1:0{(3, 4, 8, 16)[choice]}b}"
            bits += "".join(f"{value:08b}" for value in (run if is_single else run[:1]))
    return np.packbits(list(map(int, bits))).tolist()


def coco(images, categories):
    """`images` maps a file's name to its annotations: a category's id, an outline, more fields."""
    size = {"height": HEIGHT, "width": WIDTH}
    return {
        "images": [{"id": i, "file_name": name, **size} for i, name in enumerate(images)],
        "categories": [{"id": number, "name": name} for number, name in categories.items()],
        "annotations": [
            {"image_id": i, "category_id": number, "segmentation": outline, **dict(*more)}
            for i, notes in enumerate(images.values())
            for number, outline, *more in notes
        ],
    }


def polygon(*box):
    return [np.ravel(corners(*box)).tolist()]


def labelme(name, *shapes, **fields):
    keys = ("label", "shape_type", "points", "mask")
    own = [dict(zip(keys, shape, strict=False)) for shape in shapes]
    return {"shapes": own, "imagePath": name, "imageHeight": HEIGHT, "imageWidth": WIDTH} | fields


def yolo_line(number, *box):
    return " ".join(map(str, [number, *np.ravel(np.divide(corners(*box), (WIDTH, HEIGHT)))]))


def cvat(images, labels=("cat", "dog")):
    declared = "".join(f"<label><name>{name}</name></label>" for name in labels)
    body = "".join(
        f'<image {about} width="{WIDTH}" height="{HEIGHT}">{shapes}</image>'
        for about, shapes in images.items()
    )
    meta = f"<meta><job><labels>{declared}</labels></job></meta>"
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>{meta}{body}</annotations>'


def cvat_polygon(label, *box, z_order=0):
    points = ";".join(f"{x},{y}" for x, y in corners(*box))
    return f'<polygon label="{label}" points="{points}" z_order="{z_order}"/>'


def cvat_mask(label, pixels, left=0, top=0):
    runs, (height, width) = ", ".join(map(str, alternating(pixels.ravel()))), pixels.shape
    place = f'left="{left}" top="{top}" width="{width}" height="{height}"'
    return f'<mask label="{label}" rle="{runs}" {place}/>'


def region(**value):
    return {"original_width": WIDTH, "original_height": HEIGHT, "value": value}


def percent(*box):
    return (np.divide(corners(*box), (WIDTH, HEIGHT)) * 100).tolist()


def task(address, *results):
    return {"id": 1, "data": {"image": address}, "annotations": [{"result": list(results)}]}


def whole_corners(left, top, right, bottom):
    """The outermost pixels of a block, as the tools that store whole pixels have them."""
    return [[left, top], [right - 1, top], [right - 1, bottom - 1], [left, bottom - 1]]


def via_polygon(*box):
    x, y = zip(*whole_corners(*box), strict=True)
    return {"name": "polygon", "all_points_x": x, "all_points_y": y}


def via(images):
    """`images` maps a file's name to its regions: a shape, and its attributes."""
    keys = ("shape_attributes", "region_attributes")
    return {
        f"{name}99": {
            "filename": name,
            "regions": [dict(zip(keys, own, strict=True)) for own in regions],
            "file_attributes": {},
        }
        for name, regions in images.items()
    }


def cutout(pixels):
    """A PNG that is black all over, and opaque only on the shape."""
    return encoded(np.dstack([np.zeros((*pixels.shape, 3)), pixels * 255]).astype(np.uint8))


def bitmap(pixels, left, top):
    return {"data": base64.b64encode(zlib.compress(cutout(pixels))).decode(), "origin": [left, top]}


def supervisely(*objects):
    own = [{"classTitle": name, "geometryType": kind, **more} for name, kind, more in objects]
    return {"tags": [], "size": {"height": HEIGHT, "width": WIDTH}, "objects": own}


def isat(name, *objects):
    about = {"description": "ISAT", "name": name, "width": WIDTH, "height": HEIGHT}
    own = [
        {"category": label, "segmentation": whole_corners(*box), "layer": layer}
        for label, box, layer in objects
    ]
    return {"info": about, "objects": own}


def named_masks(data, split="train"):
    """Return each pair's mask by its name, with classes as their names and "-" for ignored."""
    pairs, names = data[split], dict(enumerate(data.classes)) | {data.ignore_index: "-"}
    lookup = np.vectorize(names.get, otypes=[object])
    return {pairs.pair_name(i): lookup(pairs[i][1].numpy()) for i in range(len(pairs))}


def painted(*layers):
    """Return the names of a mask on which `(name, pixels)` are painted in order."""
    mask = np.full(SIZE, "background", object)
    for name, pixels in layers:
        mask[pixels] = name
    return mask
