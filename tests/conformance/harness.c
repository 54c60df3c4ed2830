// harness LIBRARY IMAGE KERNEL...
// Runs the job in IMAGE, which starts with a team's state, and names a kernel for each launch.

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

// In words, as in walker.py and job.py.
enum { STATE_JOB = 5, STATE_YIELD = 7, JOB_LAUNCHES = 0, LAUNCH_KERNEL = 0, LAUNCH_SIZE = 5 };

int64_t walk(void *state, int64_t thread, int64_t start);

static void *work(void *state) {
    for (;;) walk(state, 1, 0);
}

int main(int argc, char **argv) {
    void *library = dlopen(argv[1], RTLD_NOW);
    int image = open(argv[2], O_RDWR);
    size_t size = lseek(image, 0, SEEK_END);
    void **state = mmap((void *)BASE, size, PROT_READ | PROT_WRITE, MAP_SHARED, image, 0);
    if (!library || state != (void *)BASE) return 1;

    void **job = state[STATE_JOB], **launch = job[JOB_LAUNCHES];
    for (int i = 3; i < argc; i++, launch += LAUNCH_SIZE)
        launch[LAUNCH_KERNEL] = dlsym(library, argv[i]);

    state[STATE_YIELD] = sched_yield;
    pthread_t worker;
    pthread_create(&worker, 0, work, state);
    for (int64_t start = 1; !walk(state, 0, start); start = 0) {}
    return 0;
}
