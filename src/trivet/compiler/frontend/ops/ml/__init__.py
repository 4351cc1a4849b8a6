"""The ops of `ai.onnx.ml`, in which scikit-learn, XGBoost and LightGBM are exported.

Their specification leaves much open, above all for two classes. Converters are tested against ONNX Runtime, so its
results decide.
"""
