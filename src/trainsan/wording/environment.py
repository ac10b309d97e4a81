"""A build, a driver and a card that do not fit."""

TEXT = {
    "torch": "PyTorch",
    "paddle": "Paddle",
    "framework": "the framework",
    "build": "the CUDA {cuda} build of {name}",
    "build.unknown": "this build of {name}",
    "card": "{name} (compute capability {capability}, {arch})",
    "card.unnamed": "a card of compute capability {capability} ({arch})",
    "no-kernels": "{build} has no kernels for {card}",
    "no-kernels.why": "the build holds code for {archs}; native code runs only on its own major "
    "version, from its own minor version up, and PTX only on its own or later cards",
    "toolkit-too-old": "{build} is too old for {card}",
    "toolkit-too-old.why": "CUDA {cuda} can't make native code that this card runs, so kernels "
    "fail, hang, or leave garbage in their output",
    "toolkit-maybe-too-old": "{build} may be too old for {card}",
    "toolkit-maybe-too-old.why": "CUDA {cuda} can't make native code that this card runs; it "
    "works only if the build holds PTX, which is not known",
    "card-dropped": "{build} no longer supports {card}",
    "card-dropped.why": "CUDA {cuda} can't make code for a card of this age",
    "cudnn-too-old": "the cuDNN in {build} does not support {card}",
    "cudnn-too-old.why": "cards from compute capability 8.0 on need cuDNN 8 or later, built for "
    "CUDA 11 or later",
    "ptx-too-new": "the driver can't compile the PTX of {build} for {card}",
    "ptx-too-new.why": "the build has only PTX for this card, and a driver for CUDA {driver} "
    "refuses PTX from CUDA {cuda} (error 222)",
    "driver-too-old": "the driver (CUDA {driver}) is too old for {build}",
    "driver-too-old.why": "the driver must know the build's major CUDA version, and before CUDA "
    "11 the minor one too, unless NVIDIA's forward-compatibility package is installed",
    "note.driver": "the driver supports CUDA up to {driver}",
    "note.cudnn": "cuDNN is {cudnn}",
    "install.from": "install a build of {name} for CUDA {first} or later that lists {arch}",
    "install.until": "install a build of {name} for CUDA {last} or earlier that lists {arch}",
    "install.between": "install a build of {name} for CUDA {first} to {last} that lists {arch}",
    "install.cudnn": "install the cuDNN (8 or later) that this build was made for, and take older "
    "copies off the library path",
    "install.older": "or install a build of {name} for CUDA {driver} or earlier",
    "driver": "update the NVIDIA driver to {linux} or later ({windows} on Windows)",
    "driver.any": "update the NVIDIA driver to one that supports CUDA {cuda}",
}
