"""A convolutional network for handwritten digits. Images are [rows, height, width, channels], here 8 by 8 by 1."""

import mlx.nn as nn

from fedmlx import Task


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        # BatchNorm's running statistics are averaged over the clients, and bypass the server's optimizer.
        self.features = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1, bias=False),
            nn.BatchNorm(8),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 16, 3, padding=1, bias=False),
            nn.BatchNorm(16),
            nn.ReLU(),
        )
        self.dropout = nn.Dropout(0.2)  # fedmlx switches between train and eval mode for you
        self.head = nn.Linear(4 * 4 * 16, 10)

    def __call__(self, x):
        return self.head(self.dropout(self.features(x).flatten(1)))


def loss(model, x, y):
    return nn.losses.cross_entropy(model(x), y, reduction="mean")


def metrics(model, x, y):
    return {"accuracy": (model(x).argmax(axis=1) == y).mean()}


# For a folder of images with a folder for each class, add schema=Schema(image=(8, 8, 1), classes=["cat", "dog"]).
task = Task(model=Model, loss=loss, metrics=metrics)
