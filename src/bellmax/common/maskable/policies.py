"""sb3-contrib's names of the policies. Every policy with discrete actions applies an env's action masks."""

from bellmax.algorithms.policy_names import CnnPolicy, MlpPolicy, MultiInputPolicy

MaskableActorCriticPolicy, MaskableActorCriticCnnPolicy = MlpPolicy, CnnPolicy
MaskableMultiInputActorCriticPolicy = MultiInputPolicy
