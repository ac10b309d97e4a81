"""The PaddlePaddle back end."""
