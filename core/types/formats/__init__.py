"""Tiled, YUV and pixel formats: how a logical tensor lies in strided memory."""
