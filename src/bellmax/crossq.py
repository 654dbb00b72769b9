from bellmax.common.algorithm import alias_policies_module

__getattr__ = alias_policies_module(__name__)
