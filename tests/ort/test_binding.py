"""`OrtValue` and I/O binding on the host. Most tests run on the real package too."""

import gc

import ml_dtypes
import numpy as np
import pytest

import trivet.ort
from tests.helpers import mocks
from tests.helpers.two_runtimes import CPU, TWO_WAYS, on_both
from trivet.ort import values
from trivet.runtime.backends.gpu.cuda import CUDA


def ramp(count):
    return np.arange(-2, 3 * count - 2, dtype=np.float32).reshape(count, 3)


@pytest.fixture
def no_gpu(monkeypatch, tmp_path):
    mocks.use_only(monkeypatch, CUDA, tmp_path / "absent.so")
    values.gpu_memory.cache_clear()
    yield
    values.gpu_memory.cache_clear()


@on_both
@pytest.mark.parametrize(
    ("dtype", "code", "name"),
    [("float32", 1, "float"), ("int64", 7, "int64"), ("bool", 9, "bool"), ("f8", 11, "double")],
)
def test_a_value_shares_its_arrays_memory(ort, dtype, code, name):
    array = np.zeros((2, 3), dtype)
    value = ort.OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.element_type(), value.data_type()) == ([2, 3], code, f"tensor({name})")
    assert (value.data_ptr(), value.tensor_size_in_bytes()) == (array.ctypes.data, array.nbytes)
    assert (value.device_name(), value.has_value(), value.is_tensor()) == ("cpu", True, True)
    value.update_inplace(np.ones(6, dtype))
    assert array.all()
    assert np.asarray(value).all()
    with pytest.raises(RuntimeError):
        value.update_inplace(np.ones(5, dtype))
    assert ort.OrtValue.ortvalue_from_shape_and_type([4, 0], code).numpy().dtype == dtype


@on_both
def test_values_cross_dlpack_without_a_copy(ort):
    array = ramp(2)
    value, address = ort.OrtValue.from_dlpack(array), array.ctypes.data
    del array
    gc.collect()
    assert value.data_ptr() == np.from_dlpack(value).ctypes.data == address
    assert value.numpy().tolist() == ramp(2).tolist()


def test_bits_can_be_read_as_another_type():
    value = trivet.ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.array([0x3FC0], np.uint16), 16)
    assert (value.data_type(), value.numpy().dtype, value.numpy()[0]) == ("tensor(bfloat16)", ml_dtypes.bfloat16, 1.5)


@on_both
def test_values_are_inputs_and_outputs_of_runs(ort):
    session, feeds = ort.InferenceSession(TWO_WAYS), {"x": ort.OrtValue.ortvalue_from_numpy(ramp(2))}
    assert session.run(["z"], feeds)[0].tolist() == (-ramp(2)).tolist()
    assert session.run_with_ort_values(["z"], feeds)[0].numpy().tolist() == (-ramp(2)).tolist()


@on_both
def test_a_binding_reads_and_writes_the_programs_memory_on_each_run(ort):
    session, x, z = ort.InferenceSession(TWO_WAYS), ramp(2), np.zeros((2, 3), np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z", "cpu", 0, 1, z.shape, z.ctypes.data)
    binding.bind_output("y")
    assert not binding.get_outputs()[1].has_value()
    addresses = set()
    for _ in range(3):
        x += 1
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        assert z.tolist() == (-x).tolist()
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [-x, np.maximum(x, 0)])
        addresses.add(binding.get_outputs()[1].data_ptr())
    assert len(addresses) == 1


@on_both
def test_an_output_can_be_the_next_input(ort):
    session = ort.InferenceSession(TWO_WAYS)
    binding, states = ort.IOBinding(session), [ort.OrtValue.ortvalue_from_numpy(ramp(2))]
    for _ in range(3):
        binding.clear_binding_inputs()
        binding.clear_binding_outputs()
        binding.bind_ortvalue_input("x", states[-1])
        binding.bind_output("z")
        session.run_with_iobinding(binding)
        states += binding.get_outputs()
    assert [each.numpy()[0, 0] for each in states] == [-2, 2, -2, 2]


@on_both
def test_a_bad_binding_is_refused(ort):
    session, x = ort.InferenceSession(TWO_WAYS), ramp(2)
    binding = session.io_binding()
    with pytest.raises(RuntimeError, match="other"):
        binding.bind_cpu_input("other", x)
    with pytest.raises(RuntimeError):
        binding.bind_output("y", "cpu", 0, np.float32, x.shape, 0)
    binding.bind_cpu_input("x", x)
    with pytest.raises(RuntimeError, match="output"):
        session.run_with_iobinding(binding)
    for wrong in np.zeros((1, 3), np.float32), np.zeros((2, 3)):
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(wrong))
        with pytest.raises(RuntimeError):
            session.run_with_iobinding(binding)
        assert not wrong.any()
    with pytest.raises(ValueError, match="session"):
        ort.InferenceSession(TWO_WAYS).run_with_iobinding(binding)


@pytest.mark.usefixtures("no_gpu")
def test_values_for_cuda_work_on_a_machine_without_it():
    session, make = trivet.InferenceSession(TWO_WAYS, providers=[CPU]), trivet.ort.OrtValue
    x, z = make.ortvalue_from_numpy(ramp(2), "cuda", 0), make.ortvalue_from_shape_and_type([2, 3], np.float32, "cuda")
    binding = session.io_binding()
    binding.bind_input("x", x.device_name(), 0, np.float32, x.shape(), x.data_ptr())
    binding.bind_ortvalue_output("z", z)
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    assert [each.device_name() for each in binding.get_outputs()] == ["cuda", "cuda"]
    assert z.numpy().tolist() == (-ramp(2)).tolist()
    with pytest.raises(RuntimeError, match="no such memory"):  # It would be another library's, on a GPU.
        binding.bind_input("x", "cuda", 0, np.float32, [3, 3], x.data_ptr())
