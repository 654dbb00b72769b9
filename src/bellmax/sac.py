from bellmax.common.algorithm import serve_as_package

__getattr__ = serve_as_package(__name__)
