"""ONNX's operators, as rows over `tw` operations. Importing this fills the table."""

from tilework.onnx.operators import activations as activations
from tilework.onnx.operators import attention as attention
from tilework.onnx.operators import blocks as blocks
from tilework.onnx.operators import casts as casts
from tilework.onnx.operators import detection as detection
from tilework.onnx.operators import elementwise as elementwise
from tilework.onnx.operators import folding as folding
from tilework.onnx.operators import indexing as indexing
from tilework.onnx.operators import movement as movement
from tilework.onnx.operators import norms as norms
from tilework.onnx.operators import products as products
from tilework.onnx.operators import quantized as quantized
from tilework.onnx.operators import random as random
from tilework.onnx.operators import recurrent as recurrent
from tilework.onnx.operators import reductions as reductions
from tilework.onnx.operators import requantized as requantized
from tilework.onnx.operators import resampling as resampling
from tilework.onnx.operators import shapes as shapes
from tilework.onnx.operators import signal as signal
from tilework.onnx.operators import transformers as transformers
from tilework.onnx.operators import warping as warping
from tilework.onnx.operators import windows as windows
