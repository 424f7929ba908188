; The launch driver, a METH_FASTCALL builtin. `driver.py` fills in the names in capitals, which are offsets in bytes
; but for the error code. %state is a tuple that starts with the table, as bytes, and torch.Tensor.
;
; The table is of int64: the number of values, the most arguments of a launch, and whether to release the GIL. Each
; launch follows: its address, the numbers of its arguments and of its constants, a (value, offset) for each argument,
; and the constants. A null address ends the table.

@PyFloat_Type = external global i8
@PyExc_TypeError = external global ptr
@PyExc_RuntimeError = external global ptr
@PyExc_MemoryError = external global ptr
declare i32 @PyType_IsSubtype(ptr, ptr)
declare double @PyFloat_AsDouble(ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyLong_FromLong(i64)
declare ptr @PyErr_Occurred()
declare void @PyErr_SetString(ptr, ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @aoti_torch_get_data_ptr(ptr, ptr)
declare void @firesteel_run_steps(ptr, ptr)

%Progress = type {ptr, ptr, ptr, i32}  ; the next launch, the values, the slots, the error code

@too_few = private constant [44 x i8] c"too few values for this sequence of kernels\00"
@no_data = private constant [51 x i8] c"a tensor passed to a compiled kernel has no memory\00"
@exhausted = private constant [56 x i8] c"a compiled kernel could not allocate its working memory\00"

define ptr @run(ptr %state, ptr %arguments, i64 %given) nounwind {
start:
  %items.at = getelementptr i8, ptr %state, i64 $TUPLE_ITEMS
  %items = load {ptr, ptr}, ptr %items.at
  %bytes = extractvalue {ptr, ptr} %items, 0
  %Tensor = extractvalue {ptr, ptr} %items, 1
  %table = getelementptr i8, ptr %bytes, i64 $BYTES_CONTENTS
  %header = load [3 x i64], ptr %table
  %count = extractvalue [3 x i64] %header, 0
  %widest = extractvalue [3 x i64] %header, 1
  %release = extractvalue [3 x i64] %header, 2
  %progress = alloca %Progress
  %values = alloca i64, i64 %count
  %slots = alloca i64, i64 %widest
  %first = getelementptr i64, ptr %table, i64 3
  %short = icmp slt i64 %given, %count
  br i1 %short, label %raise, label %unbox

; Each argument becomes eight bytes of %values: a tensor's address, a float64 or an int64.
unbox:
  %n = phi i64 [0, %start], [%n.next, %tensor], [%n.next, %float], [%n.next, %integer]
  %n.next = add i64 %n, 1
  %unboxed = icmp eq i64 %n, %count
  br i1 %unboxed, label %ready, label %classify
classify:
  %boxed.at = getelementptr ptr, ptr %arguments, i64 %n
  %boxed = load ptr, ptr %boxed.at
  %value.at = getelementptr i64, ptr %values, i64 %n
  %type.at = getelementptr i8, ptr %boxed, i64 $TYPE
  %type = load ptr, ptr %type.at
  %is.tensor = call i32 @PyType_IsSubtype(ptr %type, ptr %Tensor)
  switch i32 %is.tensor, label %tensor [i32 0, label %number]
tensor:
  %handle = getelementptr i8, ptr %boxed, i64 $TENSOR_HANDLE
  %failed = call i32 @aoti_torch_get_data_ptr(ptr %handle, ptr %value.at)
  switch i32 %failed, label %raise [i32 0, label %unbox]
number:
  %is.float = call i32 @PyType_IsSubtype(ptr %type, ptr @PyFloat_Type)
  switch i32 %is.float, label %float [i32 0, label %integer]
float:
  %real = call double @PyFloat_AsDouble(ptr %boxed)
  store double %real, ptr %value.at
  br label %unbox
integer:
  %whole = call i64 @PyLong_AsLongLong(ptr %boxed)
  store i64 %whole, ptr %value.at
  %error = call ptr @PyErr_Occurred()
  %fits = icmp eq ptr %error, null
  br i1 %fits, label %unbox, label %raised

ready:
  switch i64 %release, label %release.gil [i64 0, label %launch]
release.gil:
  %saved = call ptr @PyEval_SaveThread()
  br label %launch

launch:
  %thread = phi ptr [null, %ready], [%saved, %release.gil]
  %progress.0 = insertvalue %Progress zeroinitializer, ptr %first, 0
  %progress.1 = insertvalue %Progress %progress.0, ptr %values, 1
  %progress.2 = insertvalue %Progress %progress.1, ptr %slots, 2
  store %Progress %progress.2, ptr %progress
  call void @firesteel_run_steps(ptr @step, ptr %progress)
  %status.at = getelementptr %Progress, ptr %progress, i32 0, i32 3
  %status = load i32, ptr %status.at
  switch i64 %release, label %retake.gil [i64 0, label %report]
retake.gil:
  call void @PyEval_RestoreThread(ptr %thread)
  br label %report
report:
  switch i32 %status, label %return [i32 $OUT_OF_MEMORY, label %raise]
return:
  %wide = sext i32 %status to i64
  %result = call ptr @PyLong_FromLong(i64 %wide)
  ret ptr %result

raise:
  %class.at = phi ptr [@PyExc_TypeError, %start], [@PyExc_RuntimeError, %tensor], [@PyExc_MemoryError, %report]
  %message = phi ptr [@too_few, %start], [@no_data, %tensor], [@exhausted, %report]
  %class = load ptr, ptr %class.at
  call void @PyErr_SetString(ptr %class, ptr %message)
  br label %raised
raised:
  ret ptr null
}

; Gathers the next launch's arguments into the slots, and calls it. Returns whether to go on.
define internal i1 @step(ptr %progress) nounwind {
start:
  %state = load %Progress, ptr %progress
  %cursor = extractvalue %Progress %state, 0
  %values = extractvalue %Progress %state, 1
  %slots = extractvalue %Progress %state, 2
  %routine = load ptr, ptr %cursor
  %ended = icmp eq ptr %routine, null
  br i1 %ended, label %stop, label %describe
describe:
  %lengths = load [3 x i64], ptr %cursor
  %arity = extractvalue [3 x i64] %lengths, 1
  %constants = extractvalue [3 x i64] %lengths, 2
  %pairs = getelementptr i64, ptr %cursor, i64 3
  br label %gather
gather:
  %k = phi i64 [0, %describe], [%k.next, %copy]
  %k.next = add i64 %k, 1
  %here = getelementptr [2 x i64], ptr %pairs, i64 %k
  %gathered = icmp eq i64 %k, %arity
  br i1 %gathered, label %invoke, label %copy
copy:
  %pair = load [2 x i64], ptr %here
  %position = extractvalue [2 x i64] %pair, 0
  %offset = extractvalue [2 x i64] %pair, 1
  %base.at = getelementptr i64, ptr %values, i64 %position
  %base = load i64, ptr %base.at
  %argument = add i64 %base, %offset
  %slot = getelementptr i64, ptr %slots, i64 %k
  store i64 %argument, ptr %slot
  br label %gather
invoke:
  %code = call i32 %routine(ptr %slots, ptr %here)
  %following = getelementptr i64, ptr %here, i64 %constants
  store ptr %following, ptr %progress
  %status.at = getelementptr %Progress, ptr %progress, i32 0, i32 3
  store i32 %code, ptr %status.at
  switch i32 %code, label %stop [i32 0, label %peek]
peek:
  %next = load ptr, ptr %following
  %more = icmp ne ptr %next, null
  ret i1 %more
stop:
  ret i1 false
}
