"""FedAvg on a folder of images in plain PyTorch, as one would write it without fedthorn.

python train_images.py FOLDER MODEL SIZE CLIENTS ROUNDS BATCH
MODEL is small-cnn, or a timm model of the ResNet family, of which the last block trains.
"""

import sys

import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, random_split
from torchvision import datasets, transforms


def small_cnn(size: int, classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * (size // 4) ** 2, 64), nn.ReLU(), nn.Linear(64, classes)),
    )


def main(folder: str, name: str, size: int, clients: int, rounds: int, batch: int) -> None:
    steps = [transforms.Resize((size, size)), transforms.ToTensor()]
    if name != "small-cnn":
        steps.append(transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    train, test = (
        datasets.ImageFolder(f"{folder}/{split}", transforms.Compose(steps))
        for split in ("train", "test")
    )
    if name == "small-cnn":
        model = upper = small_cnn(size, len(train.classes))
    else:
        import timm

        model = timm.create_model(f"hf-hub:{name}", True, num_classes=len(train.classes))
        upper = nn.ModuleList([model.requires_grad_(False).layer4[-1], model.fc]).requires_grad_()
    shares = random_split(train, [1 / clients] * clients)
    state = {key: value.clone() for key, value in upper.state_dict().items()}
    for _ in range(rounds):
        total = dict.fromkeys(state, 0)
        for share in shares:
            upper.load_state_dict(state)
            model.eval()
            upper.train()
            optimizer = (
                torch.optim.SGD(upper.parameters(), 0.02, 0.9, weight_decay=5e-4)
                if name == "small-cnn"
                else torch.optim.AdamW(upper.parameters(), 5e-4)
            )
            for images, labels in DataLoader(share, batch, shuffle=True):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
            for key, value in upper.state_dict().items():
                total[key] = total[key] + value * len(share) / len(train)
        upper.load_state_dict(state := total)
        model.eval()
        with torch.no_grad():
            hits = sum(int((model(x).argmax(1) == y).sum()) for x, y in DataLoader(test, 128))
        print(f"accuracy {hits / len(test):.3f}")
    save_file(model.state_dict(), "plain.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
