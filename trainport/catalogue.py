"""The models and datasets that are built in, as far as they can be known without torch."""

from dataclasses import dataclass
from typing import Any

from trainport.resources import ModelInfo


def _defaults(epochs: int, batch_size: int, lr: float) -> dict[str, Any]:
    optimizer = {"name": "adamw", "lr": lr, "weight_decay": 0.01}
    return {"epochs": epochs, "batch_size": batch_size, "optimizer": optimizer}


_OWN_MODELS = [
    ModelInfo(
        name="linear",
        description="One linear layer over all inputs.",
        inputs=["table", "arrays", "images"],
        options={},
        defaults=_defaults(epochs=10, batch_size=64, lr=0.01),
    ),
    ModelInfo(
        name="mlp",
        description="Fully connected layers with ReLU.",
        inputs=["table", "arrays", "images"],
        options={"hidden": [256, 128], "dropout": 0.0, "batch_norm": False},
        defaults=_defaults(epochs=50, batch_size=128, lr=0.001),
    ),
    ModelInfo(
        name="small_cnn",
        description="Two convolutions with BatchNorm and pooling, then two linear layers.",
        inputs=["images"],
        options={},
        defaults=_defaults(epochs=10, batch_size=128, lr=0.001),
        min_image_size=8,
    ),
    ModelInfo(
        name="fast_cnn",
        description="For small images: six convolutions over whitened patches, trained with Muon.",
        inputs=["images"],
        options={"hidden": [64, 128, 256], "flip_average": None},
        defaults={
            "epochs": 10,
            "batch_size": 256,
            "optimizer": {"name": "muon", "lr": 0.04, "momentum": 0.7, "weight_decay": 0.0},
            "schedule": {"name": "cosine"},
            "loss": {"label_smoothing": 0.2},
            "dataset": {"augment": True},
        },
        min_image_size=9,
    ),
    ModelInfo(
        name="convnet",
        description="The network of the DataParallel tutorials, pooled to fit any image size.",
        inputs=["images"],
        options={},
        defaults=_defaults(epochs=10, batch_size=32, lr=0.0003),
        min_image_size=8,
    ),
    ModelInfo(
        name="ngram_bag",
        description="A linear model over a text's words and pairs of words, weighted by rarity.",
        inputs=["text"],
        options={},
        defaults=_defaults(epochs=10, batch_size=64, lr=0.01),
    ),
    ModelInfo(
        name="matrix_factorization",
        description="A vector and a bias for each user and each item.",
        inputs=["ratings"],
        options={"factors": 32, "regularization": 0.1},
        defaults=_defaults(epochs=20, batch_size=512, lr=0.003),
    ),
    ModelInfo(
        name="item_autoencoder",
        description="Ranks all items from a user's history, with two vectors for each item.",
        inputs=["interactions"],
        options={"factors": 128, "dropout": 0.5},
        # For some 600 users. `defaults.ranking` fits them to a log's size.
        defaults={
            "epochs": 40,
            "batch_size": 64,
            "optimizer": {"name": "adamw", "lr": 0.01, "weight_decay": 1.0},
        },
    ),
    ModelInfo(
        name="huggingface",
        description="A language model, or a classifier of text or images, from Hugging Face.",
        inputs=["text", "images", "chats", "pairs"],
        options={
            "repo": None,
            "revision": "main",
            "freeze": False,
            "lora": None,
            "quantize": None,
            "chat_template": None,
        },
        defaults=_defaults(epochs=2, batch_size=32, lr=0.00003),
    ),
    ModelInfo(
        name="timm",
        description="A classifier of images from timm, by its repository on Hugging Face.",
        inputs=["images"],
        options={"repo": None, "revision": "main", "freeze": False},
        defaults=_defaults(epochs=5, batch_size=32, lr=0.0001),
    ),
    ModelInfo(
        name="custom",
        description="Your own torch.nn.Module, as source text or in a bundle.",
        inputs=["table", "arrays", "images", "text", "ratings", "custom"],
        options={"code": None, "bundle": None, "class": None, "args": {}},
        defaults=_defaults(epochs=10, batch_size=64, lr=0.001),
    ),
]

# Family, variants, and the smallest image that they take. A test holds this to torchvision.
_TORCHVISION_FAMILIES = [
    ("", "alexnet", 63),
    ("convnext_", "tiny small base large", 32),
    ("densenet", "121 161 169 201", 29),
    ("efficientnet_", "b0 b1 b2 b3 b4 b5 b6 b7 v2_s v2_m v2_l", 8),
    ("", "googlenet", 15),
    ("", "inception_v3", 75),
    ("", "maxvit_t", 224),
    ("mnasnet", "0_5 0_75 1_0 1_3", 8),
    ("mobilenet_", "v2 v3_small v3_large", 8),
    ("regnet_x_", "400mf 800mf 1_6gf 3_2gf 8gf 16gf 32gf", 8),
    ("regnet_y_", "400mf 800mf 1_6gf 3_2gf 8gf 16gf 32gf 128gf", 8),
    ("resnet", "18 34 50 101 152", 8),
    ("resnext", "50_32x4d 101_32x8d 101_64x4d", 8),
    ("shufflenet_v2_", "x0_5 x1_0 x1_5 x2_0", 8),
    ("squeezenet", "1_0 1_1", 21),
    ("swin_", "t s b v2_t v2_s v2_b", 8),
    ("vgg", "11 11_bn 13 13_bn 16 16_bn 19 19_bn", 32),
    ("vit_", "b_16 b_32 l_16 l_32 h_14", 224),
    ("wide_resnet", "50_2 101_2", 8),
]
USUAL_IMAGE_SIZE = 224
# The size that the ImageNet weights were made for, where it is not the usual one.
PRETRAINED_IMAGE_SIZES = {
    "efficientnet_b1": 240,
    "efficientnet_b2": 288,
    "efficientnet_b3": 300,
    "efficientnet_b4": 380,
    "efficientnet_b5": 456,
    "efficientnet_b6": 528,
    "efficientnet_b7": 600,
    "efficientnet_v2_s": 384,
    "efficientnet_v2_m": 480,
    "efficientnet_v2_l": 480,
    "inception_v3": 299,
    "regnet_y_128gf": 384,
    "swin_v2_t": 256,
    "swin_v2_s": 256,
    "swin_v2_b": 256,
}

_TORCHVISION_MODELS = [
    ModelInfo(
        name=family + variant,
        description=f"torchvision's {family}{variant}.",
        inputs=["images"],
        options={"weights": "none", "freeze": False},
        defaults=_defaults(epochs=10, batch_size=64, lr=0.0005),
        min_image_size=smallest,
        max_image_size=smallest if smallest == USUAL_IMAGE_SIZE else None,
    )
    for family, variants, smallest in _TORCHVISION_FAMILIES
    for variant in variants.split()
]

MODELS = {model.name: model for model in (*_OWN_MODELS, *_TORCHVISION_MODELS)}
TORCHVISION_MODELS = frozenset(model.name for model in _TORCHVISION_MODELS)
INCEPTION_MODELS = ("googlenet", "inception_v3")
# With `init_from`, these get a row for each new user, item or word.
GROWING_MODELS = ("matrix_factorization", "item_autoencoder", "ngram_bag")
DEFAULT_MODELS = {
    "table": "mlp",
    "arrays": "mlp",
    "images": "small_cnn",
    "text": "ngram_bag",
    "ratings": "matrix_factorization",
    "interactions": "item_autoencoder",
    "custom": "mlp",
}


@dataclass(frozen=True)
class ImageSet:
    """A public set of images that workers download through torchvision."""

    torchvision_class: str
    rows: int
    classes: int
    image_size: int


IMAGE_SETS = {
    "mnist": ImageSet("MNIST", rows=60_000, classes=10, image_size=28),
    "fashion_mnist": ImageSet("FashionMNIST", rows=60_000, classes=10, image_size=28),
    "cifar10": ImageSet("CIFAR10", rows=50_000, classes=10, image_size=32),
    "cifar100": ImageSet("CIFAR100", rows=50_000, classes=100, image_size=32),
}
UNMIRRORED_SETS = ("mnist",)  # A mirrored digit is not that digit.
