from . import sdk
sdk.activate()
from ._passes.pipeline import rewrite, Pipeline
from ._passes.decompose_pad import DecomposePad
from .lowering.partitioner import Partitioner
from .lowering.quantizer import Quantizer
from .lowering import build, capture, options
def lower(m, inputs, soc="SM8650", precision="fp16", **k):
    p,i=capture.capture(m,inputs)
    return build.build(p,i,options.Options(soc,precision,Pipeline.choose(**k).rules,[inputs],600,False))
