"""The small classifier that the examples share. It is no capsule network."""

import keras


def convnet(shape: tuple[int, ...], outputs: int) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input(shape),
            keras.layers.Conv2D(32, 5, strides=2, activation="relu"),
            keras.layers.Conv2D(64, 3, strides=2, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(outputs),
        ]
    )


def classifier(shape: tuple[int, ...], classes: int) -> keras.Model:
    model = convnet(shape, classes)
    model.compile("adam", keras.losses.CategoricalCrossentropy(True), metrics=["accuracy"])
    return model
