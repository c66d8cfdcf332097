"""A pitched NV12 frame from a raw pointer, through OpenCV and into a model.

The C library's malloc and free stand for a video decoder's SDK, which lends frames and wants them back.
"""

import ctypes
import sys

import cv2
from onnx import TensorProto, helper

import tensorway as tw

WIDTH, HEIGHT, PITCH = 640, 426, 768

sdk = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)
sdk.malloc.restype = ctypes.c_void_p


def decode_frame():
    """The address of a frame that is red all over."""
    planes = bytes([81]) * PITCH * HEIGHT + bytes([90, 240]) * (PITCH * HEIGHT // 4)
    address = sdk.malloc(len(planes))
    ctypes.memmove(address, planes, len(planes))
    return address


def give_back(address):
    sdk.free(ctypes.c_void_p(address))
    print("The frame went back to the decoder.")


def mean_colour_model():
    graph = helper.make_graph(
        [helper.make_node("GlobalAveragePool", ["image"], ["colour"])],
        "mean_colour",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, "height", "width"])],
        [helper.make_tensor_value_info("colour", TensorProto.FLOAT, [1, 3, 1, 1])],
    )
    return tw.Model(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10))


def main():
    model = mean_colour_model()
    info = tw.TensorInfo.create_yuv(1, WIDTH, HEIGHT, "NV12", pitch=PITCH)

    with tw.no_copies():
        with tw.Tensor.wrap(decode_frame(), info, release=give_back) as frame:
            y, uv = frame.split_yuv()
        print(f"{y}\n{uv}")
        rgb = cv2.cvtColorTwoPlane(y[0].numpy(), uv[0].numpy(), cv2.COLOR_YUV2RGB_NV12)
        del y, uv  # the last views of the frame
        colour = model(tw.normalize(rgb[None], mean=0, std=255)).colour

    print("Mean red, green and blue:", *(f"{value:.1f}" for value in colour.flat))


if __name__ == "__main__":
    main()
