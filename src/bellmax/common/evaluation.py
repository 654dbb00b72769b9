from bellmax.inference.evaluation import evaluate_policy as evaluate_policy
