; As much of POSIX semaphores as `teams.ll` needs: one thread waits, posts do not add up, and a wait may end early.

define i32 @posix_sem_init(ptr %word, i32 %shared, i32 %value) nounwind {
  store i32 %value, ptr %word
  ret i32 0
}

define i32 @posix_sem_wait(ptr %word) nounwind {
  call void @sleep_while_zero(ptr %word)
  atomicrmw xchg ptr %word, i32 0 seq_cst
  ret i32 0
}

define i32 @posix_sem_post(ptr %word) nounwind {
  store atomic i32 1, ptr %word seq_cst, align 4
  call void @wake_sleeper(ptr %word)
  ret i32 0
}
