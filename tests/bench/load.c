// The work that the benchmark times. It is a static C program so that the baseline is the kernel's
// cost alone, which is the hardest one for a tracer to hide in. It uses only loopback.
//
//   load bind|connect|fork|flood ROUNDS   prints the nanoseconds that all rounds took
//   load hold PROCESSES                   each holds 10 listeners among 500 descriptors until this one ends
#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { SERVER_PORT = 9000, DROPPED_PORT = 9001, FIRST_BRIEF_PORT = 10000, FIRST_HELD_PORT = 20000 };

static int checked(int result, const char *call) {
    if (result < 0) {
        perror(call);
        exit(1);
    }
    return result;
}

// A new TCP socket on which `call`, bind or connect, has been made with this loopback port.
static int socket_at(int port, int (*call)(int, const struct sockaddr *, socklen_t)) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    int made = checked(socket(AF_INET, SOCK_STREAM, 0), "socket");
    checked(call(made, (struct sockaddr *)&address, sizeof address), "bind or connect");
    return made;
}

static int listening_on(int port) {
    int made = socket_at(port, bind);
    checked(listen(made, 16), "listen");
    return made;
}

static void binds(int rounds) {
    while (rounds--) close(listening_on(FIRST_BRIEF_PORT + rounds % 1000));
}

static void connections(int rounds) {
    int server = listening_on(SERVER_PORT);
    while (rounds--) {
        int client = socket_at(SERVER_PORT, connect);
        int accepted = checked(accept(server, NULL, NULL), "accept");
        close(client);
        close(accepted);
    }
}

// Each connection's first packet is dropped by a rule that the caller has made.
static void flood(int rounds) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(DROPPED_PORT)};
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    while (rounds--) {
        int client = checked(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), "socket");
        (void)!connect(client, (struct sockaddr *)&address, sizeof address);
        close(client);
    }
}

static void forks(int rounds) {
    while (rounds--) {
        if (checked(fork(), "fork") == 0) _exit(0);
        wait(NULL);
    }
}

static void hold(int processes) {
    int unfinished[2];
    checked(pipe(unfinished), "pipe");
    for (int index = 0; index < processes; index++) {
        if (checked(fork(), "fork") != 0) continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (int slot = 0; slot < 10; slot++) listening_on(FIRST_HELD_PORT + index * 10 + slot);
        while (checked(open("/dev/null", O_RDONLY), "open") < 500) continue;
        close(unfinished[1]);
        for (;;) pause();
    }
    close(unfinished[1]);
    char nothing;
    checked(read(unfinished[0], &nothing, 1), "read"); // returns when every child has closed its end
    dprintf(STDOUT_FILENO, "holding\n");
    for (;;) pause();
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*work)(int);
    } modes[] = {{"bind", binds}, {"connect", connections}, {"fork", forks}, {"flood", flood}, {"hold", hold}};

    for (size_t mode = 0; argc == 3 && mode < sizeof modes / sizeof *modes; mode++) {
        if (strcmp(argv[1], modes[mode].name) != 0) continue;
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        modes[mode].work(atoi(argv[2]));
        clock_gettime(CLOCK_MONOTONIC, &end);
        printf("%lld\n", (end.tv_sec - start.tv_sec) * 1000000000LL + end.tv_nsec - start.tv_nsec);
        return 0;
    }
    fputs("usage: load bind|connect|fork|flood ROUNDS, or load hold PROCESSES\n", stderr);
    return 2;
}
