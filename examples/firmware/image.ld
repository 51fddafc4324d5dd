ENTRY(reset)

SECTIONS {
    . = rom_origin;
    .text : { KEEP(*(.text.vectors)) *(.text .text.*) }
    .rodata : ALIGN(16) { *(.rodata .rodata.* .srodata .srodata.*) }

    /* Each boot stage starts from a fresh copy. */
    data_image = ALIGN(16);
    . = ram_origin;
    .data ALIGN(16) : AT(data_image) {
        data_start = .;
        *(.data .data.* .sdata .sdata.*)
        . = ALIGN(16);
        data_end = .;
    }

    .bss (NOLOAD) : AT(ADDR(.bss)) ALIGN(16) {
        bss_start = .;
        *(.bss .bss.* .sbss .sbss.*)
        . = ALIGN(16);
        bss_end = .;
    }

    .stack (NOLOAD) : ALIGN(16) {
        stack_bottom = .;
        . += stack_bytes;
        stack_top = .;
    }

    /* The boot code leaves this alone: a card that an earlier stage left running still uses it. */
    .uncleared (NOLOAD) : ALIGN(4096) { *(.uncleared) }

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}
