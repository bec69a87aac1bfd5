"""onnxruntime-gpu: the real CPU session, behind the CUDA provider's options and its binding of device memory."""

import numpy as np

from fobor.runtime.engines.onnxruntime import CUDA, import_onnxruntime

# The names are from cuda_execution_provider_info.cc, which refuses any that it does not know.
OPTIONS = {"device_id", "cudnn_conv_algo_search", "use_tf32"}


class OnnxRuntimeGpu:
    cuda_version = "13.0"

    def __init__(self, driver):
        self.real, self.driver, self.settings = import_onnxruntime(), driver, None

    def __getattr__(self, name):
        return getattr(self.real, name)

    def get_available_providers(self):
        return [CUDA, "CPUExecutionProvider"]

    def preload_dlls(self):
        print("The real one prints what it could not load.")

    def InferenceSession(self, path, options, providers, **keywords):
        session = self.real.InferenceSession(path, options, providers[-1:], **keywords)
        if len(providers) > 1:
            _, self.settings = providers[0]
            self.driver.require(set(self.settings) <= OPTIONS, "the CUDA provider has no such option")
            session.get_providers = self.get_available_providers
            self._bind_device_memory(session, self.settings["device_id"])
        return session

    def _bind_device_memory(self, session, device):
        real_io_binding = session.io_binding

        def io_binding():
            binding = real_io_binding()
            real_bind = binding.bind_input

            def bind_input(name, device_type, device_id, element_type, shape, buffer_ptr):
                """The session has streams of its own, so it reads the memory as it is now."""
                self.driver.require((device_type, device_id) == ("cuda", device), "the input is on another device")
                self.driver.view(buffer_ptr, np.prod(shape) * np.dtype(element_type).itemsize, device)
                real_bind(name, "cpu", 0, element_type, shape, buffer_ptr)

            binding.bind_input = bind_input
            return binding

        session.io_binding = io_binding
