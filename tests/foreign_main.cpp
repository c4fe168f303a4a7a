// Stands in for CPython, so that a launch built for another processor can run under emulation.
// Each argument is a number, or @path for a buffer, which is read and then written back.
#include <cstdio>
#include <cstdlib>
#include <vector>

struct PyObject { const char* text; std::vector<char> bytes; };
PyObject _Py_NoneStruct, *PyExc_IndexError, *PyExc_MemoryError, *PyExc_RuntimeError;

extern "C" {
i64 PyLong_AsLongLong(PyObject* object) { return atoll(object->text); }
f64 PyFloat_AsDouble(PyObject* object) { return atof(object->text); }
char* PyBytes_AsString(PyObject* object) { return object->bytes.data(); }
PyObject* PyErr_Occurred() { return nullptr; }
void PyErr_SetString(PyObject*, const char*) {}
void PyErr_SetRaisedException(PyObject*) {}
void Py_IncRef(PyObject*) {}
void* PyEval_SaveThread() { return nullptr; }
void PyEval_RestoreThread(void*) {}
}

int main(int count, char** words) {
  lf::data_pointer = [](PyObject* object) -> void* { return object->bytes.data(); };
  std::vector<PyObject*> arguments;
  for (int at = 1; at < count; ++at) {
    arguments.push_back(new PyObject{words[at], {}});
    if (words[at][0] != '@') continue;
    FILE* file = fopen(words[at] + 1, "rb");
    for (int byte; (byte = fgetc(file)) != EOF;) arguments.back()->bytes.push_back(byte);
    fclose(file);
  }
  if (!loopfuse_run(nullptr, arguments.data(), count - 1)) return 1;
  for (PyObject* argument : arguments) {
    if (argument->text[0] != '@') continue;
    FILE* file = fopen(argument->text + 1, "wb");
    fwrite(argument->bytes.data(), 1, argument->bytes.size(), file);
    fclose(file);
  }
}
