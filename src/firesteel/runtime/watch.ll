; Tells whether any watched word of memory has changed, as a METH_FASTCALL builtin. `watch.py` explains the tables.
; %state is a tuple that starts with the address of a %Tables, as an int.

%Tables = type {ptr, i64, ptr, ptr, i64}  ; words, their count, the look-ups of each word, objects, their count

declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyDict_GetItem(ptr, ptr)
declare ptr @PyTuple_New(i64)
declare ptr @Py_BuildValue(ptr, ...)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)

@nothing = private constant [1 x i8] zeroinitializer

define ptr @look(ptr %state, ptr %arguments, i64 %given) nounwind {
start:
  %first.at = getelementptr i8, ptr %state, i64 $TUPLE_ITEMS
  %first = load ptr, ptr %first.at
  %tables.at = call ptr @PyLong_AsVoidPtr(ptr %first)
  %tables = load %Tables, ptr %tables.at
  %words = extractvalue %Tables %tables, 0
  %count = extractvalue %Tables %tables, 1
  %lookups = extractvalue %Tables %tables, 2
  %objects = extractvalue %Tables %tables, 3
  %wanted = extractvalue %Tables %tables, 4
  %last = sub i64 %count, 1
  ; This comes first because it can start a garbage collection, which runs any code.
  %result = call ptr @PyTuple_New(i64 %wanted)
  %exhausted = icmp eq ptr %result, null
  br i1 %exhausted, label %done, label %next

next:
  %n = phi i64 [0, %start], [%n.next, %compare], [%n.next, %renew]
  %n.next = add i64 %n, 1
  %compared = icmp eq i64 %n, %count
  br i1 %compared, label %gather, label %compare
compare:
  ; A model's weights have pushed the words out of the caches. Any address may be prefetched, even one that is gone.
  %ahead = add i64 %n, 96
  %later = call i64 @llvm.umin.i64(i64 %ahead, i64 %last)
  %soon.at = getelementptr {ptr, i64}, ptr %words, i64 %later, i32 0
  %soon = load ptr, ptr %soon.at
  call void @llvm.prefetch.p0(ptr %soon, i32 0, i32 3, i32 1)
  %address.at = getelementptr {ptr, i64}, ptr %words, i64 %n, i32 0
  %expected.at = getelementptr {ptr, i64}, ptr %words, i64 %n, i32 1
  %address = load ptr, ptr %address.at
  %expected = load i64, ptr %expected.at
  %found = load i64, ptr %address
  %same = icmp eq i64 %found, %expected
  br i1 %same, label %next, label %differs
differs:
  %own.at = getelementptr ptr, ptr %lookups, i64 %n
  %own = load ptr, ptr %own.at
  %final = icmp eq ptr %own, null
  br i1 %final, label %changed, label %open
open:
  %dict = load ptr, ptr %own
  %pairs = getelementptr ptr, ptr %own, i64 1
  br label %pair
pair:
  %pair.at = phi ptr [%pairs, %open], [%following, %find]
  %key = load ptr, ptr %pair.at
  %ended = icmp eq ptr %key, null
  br i1 %ended, label %renew, label %find
find:
  %value.at = getelementptr ptr, ptr %pair.at, i64 1
  %following = getelementptr ptr, ptr %pair.at, i64 2
  %value = load ptr, ptr %value.at
  %present = call ptr @PyDict_GetItem(ptr %dict, ptr %key)
  %kept = icmp eq ptr %present, %value
  br i1 %kept, label %pair, label %changed
renew:
  %untagged = icmp eq i64 %expected, -1
  %tag = select i1 %untagged, i64 -1, i64 %found
  store i64 %tag, ptr %expected.at
  br label %next

gather:
  %k = phi i64 [0, %next], [%k.next, %hand]
  %k.next = add i64 %k, 1
  %gathered = icmp eq i64 %k, %wanted
  br i1 %gathered, label %done, label %hand
hand:
  %object.at = getelementptr ptr, ptr %objects, i64 %k
  %object = load ptr, ptr %object.at
  call void @Py_IncRef(ptr %object)
  %items = getelementptr i8, ptr %result, i64 $TUPLE_ITEMS
  %item.at = getelementptr ptr, ptr %items, i64 %k
  store ptr %object, ptr %item.at
  br label %gather

changed:
  call void @Py_DecRef(ptr %result)
  %none = call ptr (ptr, ...) @Py_BuildValue(ptr @nothing)
  ret ptr %none
done:
  ret ptr %result
}
